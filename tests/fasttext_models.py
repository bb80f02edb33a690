"""Small fastText models, trained on the spot."""

import random

import fasttext

WORDS = {
    "eng_Latn": "the house is near a river and we walk there with our children every day",
    "deu_Latn": "das haus liegt an einem fluss und wir gehen jeden tag mit unseren kindern dorthin",
    "srp_Cyrl": "кућа је близу реке и сваки дан идемо тамо са нашом децом",
    "srp_Latn": "kuća je blizu reke i svaki dan idemo tamo sa našom decom",
}


def train(path, words=WORDS, quantize=False, **options):
    """Save a model that tells these labels by their words, and give it as the library loads it."""
    rng, data = random.Random(0), path.with_suffix(".txt")
    lines = [f"__label__{label} {' '.join(rng.choices(words[label].split(), k=8))}\n" for label in list(words) * 100]
    data.write_text("".join(lines))
    # With fewer threads, fastText leaves part of its weights uninitialized.
    model = fasttext.train_supervised(
        str(data), dim=8, bucket=500, wordNgrams=2, lr=0.5, thread=11, verbose=0, **options
    )
    if quantize:
        model.quantize(qnorm=True, cutoff=300)
    model.save_model(str(path))
    data.unlink()
    return fasttext.load_model(str(path))


def answer(model, text):
    """The library's probability for each label, best first."""
    labels, chances = model.predict([text.replace("\n", " ")], k=-1)
    return {label.removeprefix("__label__"): float(chance) for label, chance in zip(labels[0], chances[0])}
