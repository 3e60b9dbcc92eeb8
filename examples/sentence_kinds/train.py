"""Train the sentence classifier and write its weights into the package.

python examples/sentence_kinds/train.py DATA_DIRECTORY
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from corpus import Corpus
from safetensors.numpy import load_file, save
from torch import nn
lazy from transformers import AutoModel, AutoTokenizer

from halluscope.data.sentence_kinds import (
    DILATIONS,
    KINDS,
    MAX_TOKEN_COUNT,
    UNKNOWN_INDEX,
    WEIGHTS_PATH,
    tokenize_sentence,
)

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY_SIZE, EMBEDDING_SIZE, HIDDEN_SIZE = 13_000, 72, 80
TUNED_WORD_COUNT = 300  # Rarer words keep their distilled vectors, so that unseen synonyms stay close.
FIXED_WORD_COUNT, NEIGHBOR_COUNT = 150, 12  # The most frequent words are never replaced with a neighbor.
BATCH_SIZE, BATCHES_PER_SORT = 128, 20
KIND_WEIGHTS = (2, 1, 1)


def build_vocabulary(corpus):
    """Return the words by frequency. Words of the templates all come before the size limit."""
    sampled = [corpus.sample_sentence(kind) for kind in KINDS for _ in range(10_000)]
    counts = Counter(word for text in sampled for word, is_upper in tokenize_sentence(text) if not is_upper)
    frequent = ["<unknown>", "i", *(word for word, _ in counts.most_common(TUNED_WORD_COUNT))]
    templates = " ".join(line for lines in (corpus.templates | corpus.slots).values() for line in lines)
    written = [word for word, _ in tokenize_sentence(templates)]
    for text in corpus.public["sentence"][::2]:
        counts.update(word for word, is_upper in tokenize_sentence(text) if not is_upper)
    # The encoder's own words are in order of frequency, and add general English that the corpus lacks.
    encoder_words = sorted(AutoTokenizer.from_pretrained(ENCODER).vocab.items(), key=lambda item: item[1])
    general = [word for word, _ in encoder_words if word.isascii() and word.isalpha()]
    common = [word for word, _ in counts.most_common(VOCABULARY_SIZE * 3 // 4)]
    return list(dict.fromkeys(frequent + written + common + general))[:VOCABULARY_SIZE]


@torch.no_grad()
def distil_embeddings(words):
    """Return the principal components of the encoder's vector for each word, with unit mean variance."""
    tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    order = np.argsort([len(ids) for ids in tokenizer(words).input_ids], kind="stable")
    vectors = torch.empty(len(words), encoder.config.hidden_size)
    for indices in np.array_split(order, len(words) // 256):
        inputs = tokenizer([words[index] for index in indices], padding=True, return_tensors="pt")
        summed = (encoder(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(dim=1)
        vectors[indices] = F.normalize(summed)
    vectors -= vectors.mean(dim=0)
    components = vectors @ torch.linalg.svd(vectors, full_matrices=False).Vh[:EMBEDDING_SIZE].T
    components[UNKNOWN_INDEX] = 0
    return F.normalize(components) * EMBEDDING_SIZE**0.5


class Network(nn.Module):
    """The batched, trainable form of `predict_probabilities`."""

    def __init__(self, embedding):
        super().__init__()
        layer_count = len(DILATIONS)
        self.distilled = embedding
        similarities = (rows @ embedding.T for rows in embedding.split(1000))
        self.neighbors = torch.cat([rows.topk(NEIGHBOR_COUNT).indices for rows in similarities])
        shapes = {
            "offset": (TUNED_WORD_COUNT, EMBEDDING_SIZE),
            "projection": (EMBEDDING_SIZE, HIDDEN_SIZE),
            "case": (2, HIDDEN_SIZE),
            "convolution": (layer_count, 3 * HIDDEN_SIZE, HIDDEN_SIZE),
            "context": (layer_count, HIDDEN_SIZE, HIDDEN_SIZE),
            "bias": (layer_count, HIDDEN_SIZE),
            "output": (HIDDEN_SIZE, len(KINDS)),
            "output_bias": (len(KINDS),),
        }
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) * 0.04))

    def embed_words(self, ids):
        is_tuned = (ids < TUNED_WORD_COUNT)[..., None]
        return self.distilled[ids] + 5 * is_tuned * F.embedding(
            ids.clamp(max=TUNED_WORD_COUNT - 1), self.offset
        )

    def forward(self, ids, is_upper, mask):
        if self.training:  # Replacing words with similar ones extends the templates' vocabulary.
            neighbors = self.neighbors[ids, torch.randint_like(ids, NEIGHBOR_COUNT)]
            ids = torch.where((torch.rand(ids.shape) < 0.15) & (ids >= FIXED_WORD_COUNT), neighbors, ids)
        embedded, mask = self.embed_words(ids), mask[..., None].float()
        if self.training:
            embedded = embedded + (torch.rand_like(embedded) - 0.5)
        hidden = (embedded @ self.projection + F.embedding(is_upper, self.case)) * mask
        padding_penalty = (mask - 1) * 1e4
        for layer, dilation in enumerate(DILATIONS):
            padded = F.pad(hidden, (0, 0, dilation, dilation))
            windows = torch.cat([padded[:, : ids.shape[1]], hidden, padded[:, 2 * dilation :]], dim=2)
            context = (hidden + padding_penalty).max(dim=1).values @ self.context[layer] + self.bias[layer]
            hidden = hidden + F.relu(windows @ self.convolution[layer] + context[:, None]) * mask
        pooled = F.dropout((hidden + padding_penalty).max(dim=1).values, 0.1, self.training)
        return pooled @ self.output + self.output_bias


def sample_batches(corpus, vocabulary):
    """Yield batches of new sentences without end. Sorting by length reduces the padding."""
    while True:
        kinds = corpus.random.choices(range(len(KINDS)), KIND_WEIGHTS, k=BATCH_SIZE * BATCHES_PER_SORT)
        rows = [(tokenize_sentence(corpus.sample_sentence(KINDS[kind])), kind) for kind in kinds]
        rows = [row for row in rows if 0 < len(row[0]) <= MAX_TOKEN_COUNT]
        rows.sort(key=lambda row: len(row[0]) * corpus.random.uniform(0.8, 1.25))
        for start in corpus.random.sample(range(0, len(rows), BATCH_SIZE), -(-len(rows) // BATCH_SIZE)):
            batch = rows[start : start + BATCH_SIZE]
            inputs = np.zeros((len(batch), max(len(tokens) for tokens, _ in batch), 3), dtype=np.int64)
            for index, (tokens, _) in enumerate(batch):
                inputs[index, : len(tokens)] = [
                    (vocabulary.get(word, UNKNOWN_INDEX), is_upper, 1) for word, is_upper in tokens
                ]
            yield *torch.from_numpy(inputs).unbind(dim=2), torch.tensor([kind for _, kind in batch])


def train_network(network, batches, step_count, learning_rate):
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=step_count, pct_start=0.1
    )
    losses = []
    for step, (*inputs, kinds) in zip(range(1, step_count + 1), batches, strict=False):
        loss = F.cross_entropy(network(*inputs), kinds, label_smoothing=0.01)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 500 == 0:
            print(f"step {step}: loss {np.mean(losses[-500:]):.4f}", flush=True)


@torch.no_grad()
def save_weights(network, words, path):
    """Write the embedding as int8, with its scale in the projection, and the other weights as float16."""
    embedding = network.embed_words(torch.arange(len(words)))
    scale = embedding.abs().max() / 127
    weights = dict(network.named_parameters()) | {"projection": network.projection * scale}
    tensors = {name: weight.half().numpy() for name, weight in weights.items() if name != "offset"}
    tensors["embedding"] = (embedding / scale).round().to(torch.int8).numpy()
    tensors["vocabulary"] = np.frombuffer(" ".join(words).encode(), dtype=np.uint8)
    path.write_bytes(save(tensors))


@torch.no_grad()
def load_network(path):
    """Return the words and the network that `save_weights` wrote, to continue training."""
    tensors = load_file(path)
    words = tensors.pop("vocabulary").tobytes().decode().split()
    weights = {name: torch.from_numpy(tensor).float() for name, tensor in tensors.items()}
    embedding = weights.pop("embedding")
    scale = embedding[TUNED_WORD_COUNT:].square().mean().sqrt()
    network = Network(embedding / scale)
    weights |= {"projection": weights["projection"] * scale, "offset": torch.zeros_like(network.offset)}
    network.load_state_dict(weights)
    return words, network


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--learning-rate", type=float, default=5e-3)
    parser.add_argument("--resume", action="store_true", help="continue from the weights at --output")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    corpus = Corpus(arguments.data_directory, arguments.seed)
    if arguments.resume:
        words, network = load_network(arguments.output)
    else:
        words = build_vocabulary(corpus)
        network = Network(distil_embeddings(words))
    vocabulary = {word: index for index, word in enumerate(words)}
    train_network(network, sample_batches(corpus, vocabulary), arguments.steps, arguments.learning_rate)
    save_weights(network, words, arguments.output)


if __name__ == "__main__":
    main()
