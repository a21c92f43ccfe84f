"""Write a transformers Llama as a GGUF file, as llama.cpp's converter would."""

import itertools
import json

import gguf

KINDS = ("Q4_0", "Q8_0", "Q5_1", "Q5_0", "Q4_1")  # those that `gguf` can quantise to


def write_gguf(path, model, tokenizer, kinds=KINDS):
    """The embedding is in Q8_0, and each kind of linear layer takes one of `kinds` in turn."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_name("test")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    _add_tokenizer(writer, tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    chosen, turns = {"embed_tokens": "Q8_0"}, itertools.cycle(kinds)
    for name, tensor in model.named_parameters():
        role, data = name.split(".")[-2], tensor.detach().float()
        if role in heads:
            data = data.unflatten(0, (heads[role], 2, -1)).transpose(1, 2).flatten(0, 2)
        if data.dim() == 2 and role not in chosen:
            chosen[role] = next(turns)
        kind = gguf.GGMLQuantizationType[chosen.get(role, "F32")]
        blocks = gguf.quants.quantize(data.numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, tokenizer):
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = {each["content"] for each in described["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
