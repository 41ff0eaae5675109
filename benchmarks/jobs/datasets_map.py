# Hugging Face's `Dataset.map` encodes 20,000 texts with a vocabulary of 50,000 words
# peer: unmarked
# needs: datasets
# %% portable
VOCABULARY = {f"word{n}": n for n in range(int(50_000 * SCALE))}


def encode(example):
    return {"total": sum(VOCABULARY.get(word, 0) for word in example["text"].split())}


# %%
import datasets

datasets.disable_progress_bars()
texts = [" ".join(f"word{n * step % 50_000}" for step in range(1, 20)) for n in range(int(20_000 * SCALE))]
corpus = datasets.Dataset.from_dict({"text": texts})


def job():
    return sum(corpus.map(encode, num_proc=2)["total"])
