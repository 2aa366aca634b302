"""TRL's own clients, through the adapter cycle of its asynchronous trainer."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.clients.harness import SMOLLM2, serving

TOP_K, NUM_VERSIONS = 20, 2


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The URL of SmolLM2 in fp32, and the folder that it takes updates from."""
    model, folder = str(tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("adapters")
    AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).save_pretrained(model)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(model)
    flags = f"--allow-updates={folder}", f"--served-model-name={SMOLLM2}"
    with serving(model, *flags, "--logprobs-mode=processed_logprobs") as url:
        yield url, str(folder)


def adapter_cycle(url, folder, name, top_k, num_versions):
    """Does what AsyncGRPOTrainer does with a server. The trainer itself needs a GPU."""
    import asyncio
    import multiprocessing
    import types

    import aiohttp
    import requests
    import torch
    from accelerate import Accelerator
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import AsyncGRPOConfig
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.vllm_client import VLLMClient
    from trl.trainer import async_grpo_trainer as trainer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), lora)
    prompt, version = tokenizer.encode("Three colours are"), multiprocessing.Value("i", 0)

    def config(**filters):
        settings = {"max_completion_length": 8, "temperature": 0.7, "use_cpu": True, "bf16": False}
        return AsyncGRPOConfig(folder, vllm_server_base_url=url, **settings, **filters)

    def rollout_loop(**filters):
        queues = "rollout_buffer", "exception_info_queue", "metrics_queue"
        shared = dict.fromkeys([*queues, "token_allowance", "heartbeat_value", "failed_event"])
        rows, rewards = Dataset.from_dict({"prompt": ["a"]}), [len]
        return trainer.AsyncRolloutLoop(
            *(config(**filters), name, rows, rewards, tokenizer, [tokenizer.eos_token_id]),
            **{**shared, "model_version_value": version, "lora_name": "policy"},
        )

    async def roll_out(loop):
        async with aiohttp.ClientSession() as loop.session:
            await loop._check_sampling_replay()
            await loop._init_kv_cap()
            turn = await loop.generate_one_turn(prompt)
        return turn.output_ids, turn.output_log_probs, turn.output_sampling_mask

    def judged(tokens, logprobs, masks):
        """Compares the server's logprobs with PEFT's, over the same tokens."""
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] / 0.7
        own = [
            float(row[token] - row[masks[index] if masks else slice(None)].logsumexp(0))
            for index, (row, token) in enumerate(zip(logits, tokens, strict=True))
        ]
        gap = max(abs(ours - theirs) for ours, theirs in zip(own, logprobs, strict=True))
        return {"gap": gap, "mask_sizes": masks and sorted(set(map(len, masks)))}

    client, loops = AsyncVLLMClient(url), [rollout_loop(), rollout_loop(top_k=top_k)]
    client.wait_for_server_ready()
    found = {
        "syncs_adapters": trainer.select_adapter_sync(client.get_server_info(), model, config()),
        "dtype": client.get_dtype(),
        "max_model_len": client.get_max_model_len(),
        "rollouts": [],
    }
    for number in range(1, num_versions + 1):
        for key, weight in model.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(weight, std=0.05)
        client.pause()
        trainer.save_lora_adapter(model, Accelerator(), "default", f"{folder}/policy-v{number}")
        client.load_lora_adapter(f"policy-v{number}", f"{folder}/policy-v{number}")
        client.resume()
        client.unload_lora_adapter(f"policy-v{number - 1}")
        version.value = number
        turns = [asyncio.run(roll_out(loop)) for loop in loops]
        found["rollouts"].append([judged(*turn) for turn in turns])
    with model.disable_adapter():
        found["against_the_base"] = judged(*turns[0])["gap"]
    found["models"] = [it["id"] for it in requests.get(f"{url}/v1/models").json()["data"]]

    # Its constructor insists on the vllm package, which only its NCCL methods use.
    plain = VLLMClient.__new__(VLLMClient)
    vars(plain).update(session=requests.Session(), base_url=url, model=f"policy-v{number}")
    asked = {"n": 2, "temperature": 0.7, "top_k": top_k, "max_tokens": 8}
    output = types.SimpleNamespace(**plain.generate([prompt], return_sampling_mask=True, **asked))
    found["generated"] = [
        judged(tokens, [logprob for (logprob,) in logprobs], masks)
        for tokens, logprobs, masks in zip(
            output.completion_ids, output.logprobs, output.sampling_mask, strict=True
        )
    ]
    try:
        client.init_weight_transfer_engine({"world_size": client.get_world_size() + 1})
    except Exception as error:
        found["nccl"] = str(error)
    return found


def test_the_adapter_cycle(environment, served):
    url, folder = served
    found = environment("trl").call(
        adapter_cycle, f"{url}/vllm", folder, SMOLLM2, TOP_K, NUM_VERSIONS
    )
    assert found["syncs_adapters"]
    assert (found["dtype"], found["max_model_len"]) == ("torch.float32", 8192)
    assert found["models"] == [SMOLLM2, f"policy-v{NUM_VERSIONS}"]
    whole, filtered = zip(*found["rollouts"], strict=True)
    masked = [*filtered, *found["generated"]]
    assert [it["mask_sizes"] for it in whole] == [None] * NUM_VERSIONS
    assert [it["mask_sizes"] for it in masked] == [[TOP_K]] * (NUM_VERSIONS + 2)
    assert max(it["gap"] for it in [*whole, *masked]) < 2e-3 < 0.02 < found["against_the_base"]
    assert "/v1/load_lora_adapter" in found["nccl"]
