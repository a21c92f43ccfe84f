"""Folders like those on Hugging Face's hub, with tiny models of random weights."""

import torch

WORDS = ["<pad>", "<unk>", "</s>", *(f"w{number}" for number in range(61))]


def tokenizer(**settings):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>")
    splitting = tokenizers.Tokenizer(words)
    splitting.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    settings |= {"pad_token": "<pad>", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitting, **settings)


def llama(folder, layers):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "hidden_size": 32, "intermediate_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, eos_token_id=None, initializer_range=0.2, **sizes, **heads
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def flux(folder):
    """Return a pipeline's folder, and a GGUF file of its transformer with Q8_0 in the blocks."""
    import diffusers
    import gguf
    import transformers

    torch.manual_seed(0)
    text = {"vocab_size": len(WORDS), "num_hidden_layers": 1, "num_attention_heads": 2}
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=(32,), shift_factor=0.1),
        text_encoder=transformers.CLIPTextModel(
            transformers.CLIPTextConfig(hidden_size=32, intermediate_size=32, **text)
        ),
        tokenizer=tokenizer(model_max_length=8),
        text_encoder_2=transformers.T5EncoderModel(
            transformers.T5Config(d_model=32, d_kv=16, d_ff=32, **text)
        ),
        tokenizer_2=tokenizer(),
        transformer=transformer,
    ).save_pretrained(folder / "pipeline")

    writer, kind = gguf.GGUFWriter(folder / "flux.gguf", "flux"), gguf.GGMLQuantizationType.Q8_0
    for name, weight in transformer.state_dict().items():
        if weight.dim() == 2 and "blocks" in name:
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "pipeline", folder / "flux.gguf"
