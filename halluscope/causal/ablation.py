from halluscope.causal.experiment import run_causal_test

__all__ = ["run_causal_test"]
