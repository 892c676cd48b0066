from html.parser import HTMLParser

import numpy as np
import pytest
from support import W

import tensorkeep as tk


def parsed(checkpoint):
    parser, tags, text = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = text.append
    parser.feed(checkpoint._repr_html_())
    return tags, " ".join(text)


def test_the_view_folds_modules_and_counts_ties_once():
    tags, text = parsed(tk.open({"enc.10.w": W, "enc.2.w": W + 1, "head.w": W}))
    assert tags.count("details") == 2
    assert "3 tensors, 12 parameters 48 B" in text and "head.w shares enc.10.w" in text
    assert text.index("2.w") < text.index("10.w")


def test_text_from_a_file_stays_text():
    evil = "<script>alert(1)</script><img src=x>\x1b"
    tags, text = parsed(tk.open(tk.dumps({f"{evil}.a": W, f"{evil}.b": W}, metadata={evil: evil})))
    assert not {"script", "img"} & set(tags)
    assert text.count("<script>alert(1)</script><img src=x>\\x1b") == 4


@pytest.mark.slow
def test_the_view_stays_small_for_a_hundred_thousand_tensors():
    names = [f"layers.{i // 500}.experts.{i % 500}.w" for i in range(100_000)]
    html = tk.open(tk.dumps({name: np.ones(1, "u1") for name in names}))._repr_html_()
    assert len(html) < 100_000 and "100,000 tensors" in html and "150 more" in html
