#!/usr/bin/env python3
"""Write the `llada2_moe` case: one block's logits and a whole greedy reply, from mlx-vlm.

`expected.json` holds only that `score` refuses the model. The numbers are in `diffusion.json`, for the engine's tests.
"""

import argparse
from pathlib import Path
from random import Random

import mlx.core as mx
from mlx_vlm.models.llada2_moe import Model, ModelConfig
from tokenizers import Tokenizer

import vocabulary
from arrays import to_mlx
from checkpoint import Checkpoint, write_json
from make import emptied
from parts import body, grouped
from weights import randomised

BLOCK, REPLY_TOKENS = 32, 70
QUESTION = "Which block settles first, and why is that so?"
PRINTABLE = 94  # The first ids are the visible ASCII characters.


def llada2_moe(rng: Random) -> Checkpoint:
    """Its head is sharp, so some steps settle several tokens. It writes only ASCII, so text shows the ids."""
    config = body(rng, "bailing_moe", "LLaDA2MoeModelLM") | grouped(rng, "num_experts", "num_shared_experts")
    config |= {"score_function": "sigmoid", "moe_router_enable_expert_bias": True, "use_qk_norm": True}
    model = randomised(rng, config | {"partial_rotary_factor": 0.5, "torch_dtype": "float32"}, {"lm_head": 3})
    model.tensors["lm_head.weight"][PRINTABLE:] = 0
    model.config |= {"model_type": "llada2_moe", "mask_token_id": vocabulary.SIZE - 1}
    return model


def main(out: Path, seed: int) -> None:
    source = llada2_moe(Random(f"{seed}/llada2_moe"))
    folder = source.write(emptied(out / "llada2_moe"))
    model = Model(ModelConfig.from_dict(source.config))
    model.load_weights(list(model.sanitize({name: to_mlx(it) for name, it in source.tensors.items()}).items()))

    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    prompt = tokenizer.encode(f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n").ids
    tokens = prompt + [source.config["mask_token_id"]] * (-len(prompt) % BLOCK)
    blocks = mx.arange(len(tokens)) // BLOCK
    visible = (blocks[:, None] >= blocks[None, :])[None, None]
    logits = model.language_model(mx.array([tokens]), mask=visible).logits[0, -BLOCK:, :PRINTABLE]
    reply = model.language_model.generate(mx.array([prompt]), gen_length=REPLY_TOKENS)[0].tolist()

    rounded = [[round(logit, 4) for logit in row] for row in logits.tolist()]
    numbers = {"tokens": tokens, "logits": rounded, "question": QUESTION, "reply": tokenizer.decode(reply)}
    write_json(folder / "diffusion.json", numbers)
    refusal = {"code": "input-invalid", "mentions": ["block diffusion"], "during": "score"}
    expected = {"group": "newer", "loaded": True, "layers": source.config["num_hidden_layers"], "tokens": [1, 2]}
    write_json(folder / "expected.json", expected | {"diagnostics": [refusal], "logprobs": None, "source": "mlx-vlm"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder that make.py has written")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    main(args.out, args.seed)
