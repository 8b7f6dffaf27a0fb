"""Embeds sentences with all-MiniLM-L6-v2 on the simulated RTL, and ranks them by their likeness to a query.

    pip install transformers
    python examples/sentences.py [QUERY SENTENCE...] [--bits 4] [--tokens 128] [--calibration TEXT_FILE]

transformers downloads the weights from Hugging Face. Without --calibration, the model is calibrated on a few
lines in this file. That shows the steps; for real use, give a few hundred lines of your own kind of text.
"""

import argparse
import logging
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import bitdial

NETWORK = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "How can I make my battery last longer?",
    "The bakery on the corner closes at noon on Sundays.",
    "Dimming the screen is the easiest way to save power.",
    "Our train was held outside the station for an hour.",
]
CALIBRATION = """\
Heavy rain flooded the lower fields, and the harvest was late.
Where is the nearest pharmacy that is open after midnight?
The committee voted 7 to 2 in favour of the new budget.
Whisk three eggs with sugar until the mixture turns pale.
A compiler translates source code into machine instructions.
She scored twice in the second half!
Shares fell by 4.5% after the company missed its forecast.
I can't log in, and the reset link never arrives.
Mitochondria supply the cell with chemical energy.
The treaty of 1648 ended thirty years of war in Europe.
What a dull film: nothing happens for two hours.
Turn left at the bridge, then follow the river north.
Patients with a fever should rest and drink water.
The orchestra opened with a short piece for strings.
Thanks, see you tomorrow.
Light from the distant galaxy is shifted towards the red.
""".splitlines()


class Embedder(torch.nn.Module):
    """The encoder, and then the mean over a sentence's tokens, scaled to unit length."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NETWORK)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        weights = attention_mask[..., None].float()
        return torch.nn.functional.normalize((tokens * weights).sum(1) / weights.sum(1))


def passages() -> list[str]:
    """Returns 64 texts of different lengths, each made of the calibration lines."""
    random = np.random.default_rng(0)
    return [" ".join(random.choice(CALIBRATION, 1 + index % 4, replace=False)) for index in range(64)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="a query, and the sentences to rank")
    parser.add_argument("--bits", type=int, default=8, help="the width of the weights")
    parser.add_argument("--tokens", type=int, default=32, help="the length that texts are padded or cut to")
    parser.add_argument("--calibration", type=Path, metavar="TEXT_FILE", help="a text on each line")
    arguments = parser.parse_args()
    if len(arguments.sentences) < 2:
        parser.error("give a query and at least one sentence")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("bitdial_sim").setLevel(logging.INFO)

    tokenizer = AutoTokenizer.from_pretrained(NETWORK)
    layout = {"padding": "max_length", "truncation": True, "max_length": arguments.tokens}
    texts = arguments.calibration.read_text().splitlines() if arguments.calibration else passages()
    calibration, x = (tokenizer(each, return_tensors="pt", **layout) for each in (texts, arguments.sentences))

    print("Quantizing all-MiniLM-L6-v2")
    embedder, bits = Embedder().eval(), arguments.bits
    model = bitdial.quantize(embedder, calibration, bits=(8, bits))
    with bitdial.connect("sim", config="reference") as device:
        net = device.load(model)
        embeddings = np.asarray(net.run(x, bits=bits))
        if not np.array_equal(embeddings, model.golden(x, bits=bits)):
            sys.exit(str(bitdial.find_difference(device, net, x, bits)))
        print(f"{net.stats.cycles // len(embeddings):,} cycles a sentence at {bits} bits, equal to golden")

    with torch.no_grad():
        exact = embedder(x["input_ids"], x["attention_mask"]).numpy()
    query, *others = arguments.sentences
    print(f"\n{query}\n  core  float")
    scores = zip(embeddings[1:] @ embeddings[0], exact[1:] @ exact[0], others, strict=True)
    for on_core, in_float, sentence in sorted(scores, reverse=True):
        print(f"{on_core:6.3f} {in_float:6.3f}  {sentence}")


if __name__ == "__main__":
    try:
        main()
    except (bitdial.BitdialError, OSError) as error:
        sys.exit(f"error: {error}")
