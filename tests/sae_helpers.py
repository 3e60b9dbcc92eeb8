"""Small SAEs with known behavior, and a reference reader of activations."""

import re
from string import ascii_lowercase, ascii_uppercase

import numpy as np
import pandas as pd
import synthetic
import tiny
import torch
from sae_lens import SAE, StandardSAE, StandardSAEConfig
from sae_lens.saes.sae import SAEMetadata
from scipy import sparse
from transformers import AutoModelForCausalLM

import halluscope as hs
from halluscope.model import Tokens
from halluscope.sae.encoding import Activations

TRAIN = synthetic.examples(30)


def create_identity_sae(hook, width=32, **config):
    """Concatenates relu(x) and relu(-x), so it reconstructs any input exactly."""
    metadata = SAEMetadata(hook_name=hook, model_name="other", **config.pop("metadata", {}))
    sae = StandardSAE(StandardSAEConfig(d_in=width, d_sae=2 * width, metadata=metadata, **config))
    sae.W_dec.data = torch.cat([torch.eye(width), -torch.eye(width)])
    sae.W_enc.data = sae.W_dec.data.T.contiguous()
    return sae


def read_hook(model, example, hook, lens=None):
    tokens = model.encode(example.question, example.answer)
    with torch.no_grad():
        return (lens or model.lens).run_with_cache(tokens.ids[None])[1][hook][0, tokens.answer_start :]


def create_random_sae(architecture, size=64, **config):
    """Reads layer 1 of a tiny model. Every parameter is perturbed, so that none is constant."""
    metadata = {"hook_name": "blocks.1.hook_resid_post", "model_from_pretrained_kwargs": {}}
    config = {"architecture": architecture, "d_in": 32, "d_sae": size, "k": 4, "metadata": metadata} | config
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sae = SAE.from_dict(config).requires_grad_(False)
        for parameter in sae.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return sae


def create_planted_examples(question_count, seed=0):
    """A true answer has lowercase letters and a false one uppercase, so that no few tokens mark a class."""
    rng = np.random.default_rng(seed)
    return hs.Examples(
        hs.Example(
            f"What is {seed}-{i}?", " ".join(rng.choice(list(letters), 2)), hallucinated=letters.isupper()
        )
        for i in range(question_count)
        for letters in (ascii_lowercase, ascii_uppercase)
    )


def create_planted_model(llama_directory):
    """Residual unit 0 marks uppercase letters and is never read. Unit 1 is constant and promotes them."""
    network = AutoModelForCausalLM.from_pretrained(llama_directory).requires_grad_(False)
    tokenizer = tiny.tokenizer(chat=True)
    uppercase_ids = tokenizer.convert_tokens_to_ids(list(ascii_uppercase))
    for name, weight in network.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight *= 0.02
            weight[:2] = 0
        elif name.endswith(("proj.weight", "lm_head.weight")):
            weight[:, :2] = 0
    embeddings = network.model.embed_tokens.weight
    embeddings[:, 0], embeddings[:, 1] = 0, 0.5
    embeddings[uppercase_ids, 0] = 0.05
    network.lm_head.weight[uppercase_ids, 1] = 1.0
    return hs.HookedModel(network, tokenizer=tokenizer)


class WordFeatures:
    """Stands in for `Features`, with a token for each word and mark. The signals come from the text alone."""

    def __init__(self, examples, surprisal=None):
        vocabulary, self.tokens, overlap = {}, [], []
        for example in examples:
            matches = list(re.finditer(r"\s*(?:\d|[^\W\d]{1,8}|\S)", example.answer))
            ids = torch.tensor([vocabulary.setdefault(match[0], len(vocabulary)) for match in matches])
            self.tokens.append(Tokens(ids, None, np.array([match.span() for match in matches]), 0, 0))
            overlap += [
                [match[0].strip() in (example.context or "").split(), 0, 0, 0, 0] for match in matches
            ]
        self.lengths = np.array([len(text.ids) for text in self.tokens])
        likelihood = torch.zeros(len(overlap), 2)
        likelihood[:, 0] = torch.as_tensor(0 if surprisal is None else surprisal)
        self.signals = {"overlap": torch.tensor(overlap).float(), "likelihood": likelihood}

    def __getitem__(self, feature):
        return self.signals[feature.signal.kind][:, None]

    def create_activations(self, values):
        """`values` is token × latent."""
        latents = pd.DataFrame({"dictionary": "d", "latent": range(values.shape[1]), "supervised": False})
        ids = np.concatenate([text.ids for text in self.tokens])
        return Activations(sparse.csr_array(values.astype(np.float32)), ids, self.lengths, latents)
