"""SmolVLM, and the Llama inside it on its own."""

from dataclasses import dataclass

import transformers as hf

import vocabulary
from shapes.common import Blueprint, Text, Tower, text_settings, tower_settings


@dataclass(frozen=True)
class SmolVLM:
    text: Text
    tower: Tower
    longest_edge: int

    def blueprint(self) -> Blueprint:
        tokenizer = vocabulary.smolvlm_tokenizer(self.text.vocab)
        config = hf.Idefics3Config(
            text_config={**text_settings(self.text, tokenizer), "rms_norm_eps": 1e-5},
            vision_config=tower_settings(self.tower),
            scale_factor=self.tower.fold,
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
            pad_token_id=tokenizer.pad_token_id,
        )
        images = hf.Idefics3ImageProcessor(
            size={"longest_edge": self.longest_edge},
            max_image_size={"longest_edge": self.tower.tile},
        )
        processor = hf.Idefics3Processor(
            images, tokenizer, self.tower.rows_a_side**2, vocabulary.SMOLVLM_TEMPLATE
        )
        return Blueprint(hf.Idefics3ForConditionalGeneration, config, processor)


@dataclass(frozen=True)
class Llama:
    text: Text

    def blueprint(self) -> Blueprint:
        tokenizer = vocabulary.llama_tokenizer(self.text.vocab)
        config = hf.LlamaConfig(**text_settings(self.text, tokenizer), tie_word_embeddings=True)
        return Blueprint(hf.LlamaForCausalLM, config, tokenizer)
