"""Compare sentences with a pretrained encoder, on the GPU if there is one and otherwise emulated.

Needs `pip install transformers`, and downloads about 90 MB.
"""

import sys

import torch

try:
    from transformers import AutoModel, AutoTokenizer
except ModuleNotFoundError:
    sys.exit("This example needs Transformers: run `pip install transformers`.")

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The cat sleeps on the sofa.", "A kitten is napping.", "Interest rates rose again."]


def embed(encoder, tokens):
    mask = tokens["attention_mask"].unsqueeze(-1)
    summed = (encoder(**tokens).last_hidden_state * mask).sum(dim=1)
    return torch.nn.functional.normalize(summed, dim=-1)


def main():
    device, options = ("cuda", {}) if torch.cuda.is_available() else ("cpu", {"arch": "gfx1101"})
    model = AutoModel.from_pretrained(NAME).eval().to(device)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)

    compiled = torch.compile(model, backend="inductor_rocm", options=options)

    with torch.no_grad():
        embeddings, expected = embed(compiled, tokens), embed(model, tokens)
    for sentence, similarity in zip(SENTENCES[1:], embeddings[1:] @ embeddings[0], strict=True):
        print(f"{similarity:5.2f}  {SENTENCES[0]!r} and {sentence!r}")
    torch.testing.assert_close(embeddings, expected)
    print("Emulated for gfx1101," if options else "On the GPU,", "the model matches eager.")


if __name__ == "__main__":
    main()
