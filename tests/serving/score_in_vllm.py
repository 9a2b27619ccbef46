"""Runs in vLLM's environment: `score_in_vllm.py JOBS.json` writes each job's result beside it.

One process takes all jobs, since importing vLLM is most of the time.
"""

import gc
import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory


def log_probabilities(ids, options):
    """Of each token of `ids` but the first."""
    small = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 1}
    engine = LLM(enforce_eager=True, skip_tokenizer_init=True, **small, **options)
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = engine.generate([{"prompt_token_ids": ids}], sampling, use_tqdm=False)
    return [step[i].logprob for i, step in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]


if __name__ == "__main__":
    jobs = Path(sys.argv[1])
    results = {}
    for name, (ids, options) in json.loads(jobs.read_text()).items():
        try:
            results[name] = log_probabilities(ids, options)
        except Exception as error:
            results[name] = f"{type(error).__name__}: {error}"
        cleanup_dist_env_and_memory()
        gc.collect()
    jobs.with_name("results.json").write_text(json.dumps(results))
