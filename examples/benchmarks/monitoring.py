"""What stopping and resampling gain on the model's own answers.

python examples/benchmarks/monitoring.py halueval_qa.jsonl
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import typer

import halluscope as hs
from halluscope.data import matches
from halluscope.evaluation import metrics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def measure_actions(data: str, model: str = MODEL, held_out: int = 150, samples: int = 1, tokens: int = 16):
    """Fit on the model's own answers to some questions, and act on the others."""
    hooked, brief = hs.HookedModel(model), "Answer in a few words."
    questions = [replace(q, example=replace(q.example, system=brief)) for q in hs.load_questions(data)]
    order = np.random.default_rng(0).permutation(len(questions))
    test, train = ([questions[i] for i in part] for part in (order[:held_out], order[held_out:]))
    examples = hs.label_generations(hooked, train, samples=samples, max_new_tokens=tokens)
    print(examples, flush=True)
    detector = hs.Detector(hooked).fit(examples)

    rows, greedy = [], []
    for seed, question in enumerate(test):
        steps, example = [], question.example
        results = {"greedy": detector.generate(example, max_new_tokens=tokens, on_step=steps.append)}
        for pick in ("risk", "likelihood"):
            results[pick] = detector.generate(
                example, max_new_tokens=tokens, on_risk="resample", pick=pick, seed=seed
            )
        row = {name: matches(result.answer, question.references) for name, result in results.items()}
        row |= {f"{name} tokens": len(result.tokens) for name, result in results.items()}
        rows.append(
            row
            | {
                "stopped": detector.fitted_detector.risk_model.get_stop_threshold("all")
                < max(s.raw_logit for s in steps[min(3, len(steps)) - 1 :])
            }
        )
        greedy.append(replace(results["greedy"].example, hallucinated=not row["greedy"]))
    print(detector.evaluate(hs.Examples(greedy)))

    table, draws = pd.DataFrame(rows).astype(float), metrics.draw_bootstrap_weights(len(rows))

    def format_share(numerators, denominators):
        return "{:.3f} [{:.3f}, {:.3f}]".format(
            *metrics.compute_interval(
                metrics.compute_ratio(numerators, denominators, np.arange(len(rows)), draws)
            )
        )

    every, right = np.ones(len(rows)), table.greedy
    print(f"stop: {format_share(table.stopped * right, right)} of right answers")
    print(f"stop: {format_share(table.stopped * (1 - right), 1 - right)} of wrong answers")
    for name in ("greedy", "likelihood", "risk"):
        token_count = table[f"{name} tokens"].mean()
        print(f"{name}: accuracy {format_share(table[name], every)}, {token_count:.1f} tokens")
    for name in ("greedy", "likelihood"):
        print(f"risk - {name}: {format_share(table.risk - table[name], every)}")


if __name__ == "__main__":
    app()
