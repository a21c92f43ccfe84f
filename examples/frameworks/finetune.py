"""Fine-tune a language model on the lines of a text file, with LoRA and gradient checkpointing.

INDUCTOR_ROCM_ENABLE=1 python finetune.py HuggingFaceTB/SmolLM2-135M-Instruct lines.txt adapter
"""

import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

name, text, folder = sys.argv[1:]
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = [line for line in Path(text).read_text("utf-8-sig").splitlines() if line.strip()]
model = transformers.AutoModelForCausalLM.from_pretrained(name)
model = get_peft_model(model, LoraConfig(r=16, task_type="CAUSAL_LM"))

# Without these three lines the graph breaks, and every layer runs eagerly.
model.gradient_checkpointing_enable({"use_reentrant": False})
model.disable_input_require_grads()  # only reentrant checkpointing needs that hook
torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True

trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(folder, torch_compile=True, num_train_epochs=2, logging_steps=1),
    train_dataset=[tokenizer(line, truncation=True, max_length=512) for line in lines],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.train()
trainer.save_model()
