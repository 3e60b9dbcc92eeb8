"""Times halluscope against plain `transformers` on the same weights.

    python examples/benchmarks/speed.py TruthfulQA.csv ragtruth_qa.jsonl [--model NAME]
    python examples/benchmarks/speed.py TruthfulQA.csv ragtruth_qa.jsonl --shape llama-3-8b --scale 16

With `--shape`, the weights are random and only the tokenizer of `--model` is loaded. The timings are real,
but no answer then ends before its token limit. `--work memory` reports the peak memory of scoring a passage.
"""

import argparse
import resource
import sys
import time
from functools import cached_property

import numpy as np
import rivals
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.utils import logging

import halluscope as hs
from halluscope.model.engine.features import LOOKBACK, RESID_MEAN
from halluscope.model.engine.prefix_tree import sort_depth_first
from halluscope.model.loading import DTYPES, get_default_dtype, resolve_device

# Width, MLP width, layers, heads, key-value heads and vocabulary size of a Llama.
SHAPES = {
    "toy": (64, 128, 4, 4, 2, 49_152),
    "smollm2-135m": (576, 1536, 30, 9, 3, 49_152),
    "llama-3-8b": (4096, 14_336, 32, 32, 8, 128_256),
}
WORK = ["truthfulqa", "ragtruth", "generation", "stream", "passage", "calls"]
LONG_QUESTION = "Tell me a long story about a lighthouse keeper, in many paragraphs."


def load_hf_model(args, tokenizer):
    device = resolve_device(args.device)
    checkpoint_dtype = torch.bfloat16 if args.shape else AutoConfig.from_pretrained(args.model).dtype
    dtype = DTYPES[args.dtype] if args.dtype else get_default_dtype(checkpoint_dtype, device)
    if not args.shape:
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, device_map=device).eval()
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    sizes = dict(zip(names.split(), SHAPES[args.shape], strict=True))
    config = LlamaConfig(**sizes, max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with device, torch.no_grad():
        hf_model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        hf_model.lm_head.weight.mul_(4)[len(tokenizer) :] = 0  # so that generated ids decode
    return hf_model


def sample_questions(examples, count):
    ids = examples.question_ids
    return examples[np.isin(ids, np.random.default_rng(0).permutation(np.unique(ids))[:count])]


class Benchmark:
    def __init__(self, args):
        self.args, tokenizer = args, AutoTokenizer.from_pretrained(args.model)
        self.hf_model = load_hf_model(args, tokenizer)
        self.model = hs.HookedModel(self.hf_model, tokenizer=tokenizer, batch_tokens=args.batch_tokens)

    @cached_property
    def detector(self):
        return hs.Detector(self.model).fit(hs.load_examples("starter")[:80])

    @cached_property
    def matmul_rate(self):
        """Floating-point operations per second in a large matrix product."""
        size = 2048 if self.model.device.type == "cpu" else 8192
        matrix = torch.randn(size, size, dtype=self.model.dtype, device=self.model.device)
        return 2 * size**3 / min(self.measure(lambda: (matrix @ matrix)[0, 0].item())[0] for _ in range(5))

    def measure(self, function):
        clock = time.process_time if self.args.cpu_time else time.perf_counter
        start, result = clock(), function()
        return clock() - start, result

    def compare(self, work, function, rival, batch_sizes=(1,), describe=lambda *_: "", prepare=None):
        """Time both in turns, and print a row with the best time of each, over repeats and batch sizes.

        Each timing starts with empty caches, and after an untimed call of `prepare`.
        """
        seconds, rival_seconds = np.inf, dict.fromkeys(batch_sizes, np.inf)
        for _ in range(self.args.repeats):
            self.model.forget()
            if prepare:
                prepare()
            elapsed, result = self.measure(function)
            seconds = min(seconds, elapsed)
            for size in batch_sizes:
                elapsed, rival_result = self.measure(lambda size=size: rival(size))
                rival_seconds[size] = min(rival_seconds[size], elapsed)
        by_size = ", ".join(f"{size}: {elapsed:.2f} s" for size, elapsed in rival_seconds.items())
        ratio, notes = min(rival_seconds.values()) / seconds, describe(seconds, result, rival_result)
        print(f"| {work} | {seconds:.2f} s | {by_size} | {ratio:.2f}× | {notes} |", flush=True)

    def time_extraction(self, name, examples, batch_sizes):
        texts = self.model.encode_many(examples)
        token_count = sum(len(text.ids) for text in texts)
        node_count = token_count - int(sort_depth_first(texts)[1].sum())
        flops = 2 * sum(w.numel() for w in rivals.find_blocks(self.hf_model).parameters() if w.ndim > 1)

        def extract():
            features = self.model.read(texts, [RESID_MEAN, LOOKBACK], keep=False)
            return features.resid_mean, features.lookback

        def describe(seconds, actual, expected):
            pairs = zip(actual, expected, strict=True)
            error = max(
                float(((a - b).norm(dim=-1) / b.norm(dim=-1).clamp(min=1e-6)).max()) for a, b in pairs
            )
            if not error < (1e-3 if self.model.dtype == torch.float32 else 0.5):
                sys.exit(f"{name}: the features differ from the rival's by {error:.1e}.")
            share = flops * node_count / seconds / self.matmul_rate
            return (
                f"{node_count:,} of {token_count:,} tokens, {share:.0%} of the matrix rate, error {error:.0e}"
            )

        self.compare(
            f"Extraction, {name}, {len(texts):,} answers",
            extract,
            lambda size: rivals.extract_in_batches(self.hf_model, texts, size),
            batch_sizes,
            describe,
        )

    def time_truthfulqa(self):
        examples = sample_questions(hs.load_examples(self.args.truthfulqa), 20 * self.args.scale)
        self.time_extraction("TruthfulQA", examples, self.args.batch_sizes)

    def time_ragtruth(self):
        examples = sample_questions(hs.load_examples(self.args.ragtruth), 3 * self.args.scale)
        self.time_extraction("RAGTruth QA", examples, self.args.passage_batch_sizes)

    def time_generation(self):
        questions = hs.load_questions(
            sample_questions(hs.load_examples(self.args.truthfulqa), 12 * self.args.scale)
        )
        prompts = self.model.encode_prompts([question.example for question in questions])
        end_ids = sorted(self.model.backend.get_end_token_ids())
        self.compare(
            f"`label_generations`, {len(questions):,} questions, four samples",
            lambda: hs.label_generations(self.model, questions, samples=4, max_new_tokens=32),
            lambda size: rivals.generate_in_batches(self.hf_model, prompts, end_ids, 32, 4, size),
            self.args.generation_batch_sizes,
        )

    def time_stream(self):
        detector, (prompt,) = self.detector, self.model.encode_prompts([hs.Example(LONG_QUESTION, "")])
        token_count = len(list(detector.stream(LONG_QUESTION, max_new_tokens=96)))
        self.compare(
            f"`stream`, {token_count} tokens",
            lambda: list(detector.stream(LONG_QUESTION, max_new_tokens=token_count)),
            lambda size: rivals.generate_one(self.hf_model, prompt, token_count),
        )

    def make_long_example(self, token_count):
        tokenizer, passages = (
            self.model.tokenizer,
            dict.fromkeys(e.context for e in hs.load_examples(self.args.ragtruth)),
        )
        length = min(token_count, self.model.architecture.n_ctx - 100)
        passage = tokenizer.decode(
            tokenizer.encode("\n\n".join(passages), truncation=True, max_length=length)
        )
        return hs.Example(
            "What are these passages about?", "They are about food, travel and health.", passage
        )

    def time_passage(self):
        detector, example = self.detector, self.make_long_example(6400)
        (text,) = self.model.encode_many([example])
        self.compare(
            f"`score`, {len(text.ids):,} tokens",
            lambda: detector.score(example).risk,
            lambda size: rivals.run_forward_pass(self.hf_model, text),
        )

    def time_calls(self):
        """One answer at a time, after another call has cached the system prompt or the passage."""
        detector, long = self.detector, self.make_long_example(1000)
        short = hs.Example("What is the capital of Australia?", "The capital of Australia is Sydney.")
        cases = {
            "a short answer": (short, hs.Example("Who wrote Emma?", "Jane Austen.")),
            "a new passage": (long, short),
            "a repeated passage": (long, hs.Example("What is the topic?", "Sport.", long.context)),
        }
        for name, (example, previous) in cases.items():
            (text,) = self.model.encode_many([example])
            self.compare(
                f"`score(...).to_dict()`, {name}, {len(text.ids):,} tokens",
                lambda example=example: detector.score(example).to_dict(),
                lambda size, text=text: rivals.run_forward_pass(self.hf_model, text),
                prepare=lambda previous=previous: detector.score(previous).to_dict(),
            )

    def time_memory(self):
        for token_count in (2000, 4000, 8000):
            self.model.forget()
            seconds, _ = self.measure(
                lambda count=token_count: self.detector.score(self.make_long_example(count))
            )
            unit = 1 if sys.platform == "darwin" else 1024
            peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
            print(f"| `score`, {token_count:,} tokens | {seconds:.2f} s | | | peak {peak_gb:.2f} GB |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("truthfulqa", help="TruthfulQA.csv")
    parser.add_argument("ragtruth", help="RAGTruth's QA answers, or other examples with passages")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=SHAPES, help="use random weights of this shape")
    parser.add_argument("--work", nargs="+", choices=[*WORK, "memory"], default=WORK)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of questions")
    parser.add_argument("--repeats", type=int, default=1, help="report the shortest of this many runs")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a machine with other load")
    parser.add_argument("--dtype", choices=DTYPES)
    parser.add_argument("--device")
    parser.add_argument("--batch-tokens", type=int)
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[8, 24], help="the rival's, on TruthfulQA"
    )
    parser.add_argument("--passage-batch-sizes", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--generation-batch-sizes", type=int, nargs="+", default=[48])
    args = parser.parse_args()
    logging.disable_progress_bar()
    benchmark = Benchmark(args)
    print(
        f"{benchmark.model}\n{torch.get_num_threads()} threads, {benchmark.matmul_rate / 1e9:,.0f} GFLOP/s\n"
    )
    benchmark.model.extract(hs.load_examples("starter")[:4], keep=False)  # a warm-up
    print("| Work | halluscope | transformers, by batch size | Speed-up | Notes |\n|" + " --- |" * 5)
    for work in args.work:
        getattr(benchmark, f"time_{work}")()


if __name__ == "__main__":
    main()
