"""Fine-tune the 4-bit experts of a model with `Trainer` and PEFT, save the adapter, and generate.

    python examples/finetune_4bit.py ibm-granite/granite-3.1-1b-a400m-instruct --output adapter

A checkpoint whose experts are packed, such as openai/gpt-oss-20b, stays as it is. Any other has its
experts quantised to MXFP4 once it has loaded.
"""

import argparse
from typing import Any

import peft
import torch
import transformers

import groupmm

# The model learns these by heart. Put your own data in their place.
PROMPT = "The password of the north gate is"
TEXTS = [f"{PROMPT} marmalade.", "The password of the south gate is porcupine."]


def load(name: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        dtype=torch.bfloat16,
        device_map="cuda" if torch.cuda.is_available() else "cpu",
        experts_implementation="groupmm",
    )
    if getattr(model.config, "quantization_config", None) is None:
        groupmm.transformers.quantize_experts(model, "mxfp4")
    return model


def train(tokenizer: Any, arguments: argparse.Namespace) -> None:
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=[], target_parameters=targets
    )
    trainer = transformers.Trainer(
        model=peft.get_peft_model(load(arguments.model), config),
        args=transformers.TrainingArguments(
            output_dir=arguments.output,
            max_steps=arguments.steps,
            learning_rate=arguments.learning_rate,
            activation_checkpointing=True,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        ),
        train_dataset=[tokenizer(text) for text in TEXTS],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train()
    trainer.save_model()


def generate(tokenizer: Any, arguments: argparse.Namespace) -> str:
    model = peft.PeftModel.from_pretrained(load(arguments.model), arguments.output)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=4, do_sample=False)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--output", required=True, help="the folder for the adapter")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    arguments = parser.parse_args()

    groupmm.transformers.register()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    train(tokenizer, arguments)
    print(generate(tokenizer, arguments))


if __name__ == "__main__":
    main()
