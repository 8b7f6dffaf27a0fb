"""A model that has collapsed, from `quantize` to a run."""

import copy
import warnings

import numpy as np
import pytest
from msgspec.structs import replace

import bitdial
from bitdial import BitdialError, BitdialWarning
from bitdial_golden.graph import floating
from bitdial_golden.metrics import measuring
from bitdial_golden.metrics.agreement import agreement
from bitdial_golden.reference import run
from bitdial_spec.model.collapse import diagnose
from support.sketches import classifier

SKETCH = classifier()
GRAPH, X = SKETCH.graph(), SKETCH.samples(128)


@pytest.fixture(scope="module")
def model():
    return bitdial.quantize(GRAPH, X, bits=(8,))


def quickest(model, **options):
    # With so slow a memory, every bit of every layer costs cycles.
    config = bitdial.Config(rows=16, columns=8, lanes=4, memory_bytes_per_cycle=0.1)
    cycles = model.estimate_cycles(dict.fromkeys(model.widths(8), 1), config)
    with pytest.warns(BitdialWarning, match="collapsed with the profile 'fast'"):
        return model.with_profile("fast", cycles, config, **options)


def test_a_new_models_profile_is_measured_and_refused(model, tmp_path):
    quickest(model).save(tmp_path / "net.bitdial")
    loaded = bitdial.load(tmp_path / "net.bitdial")
    found = loaded.assess("fast")
    expected = agreement(floating.predict(GRAPH, X), run(loaded, X, "fast"), model.agreement_measure)
    assert not found.estimated and found.agreement.value == pytest.approx(expected, abs=1e-4)
    with pytest.raises(BitdialError, match=r"collapsed with the profile 'fast'.*measured"):
        bitdial.connect("golden").load(loaded).run(X[:1], "fast")
    with pytest.warns(BitdialWarning, match="collapsed"):
        loaded.golden(X[:1], "fast")


def test_no_sample_is_saved_and_a_loaded_models_profile_is_estimated_unless_given_some(model, tmp_path):
    model.save(tmp_path / "net.bitdial")
    (codes,) = model.probe.samples.codes.values()
    assert codes[0].tobytes() not in (tmp_path / "net.bitdial").read_bytes()
    loaded = bitdial.load(tmp_path / "net.bitdial")
    assert loaded.probe.samples is copy.deepcopy(model).probe.samples is None
    assert quickest(loaded).assess("fast").estimated
    assert quickest(loaded, source=GRAPH, data=X).assess("fast") == quickest(model).assess("fast")
    with pytest.raises(BitdialError, match="give both"):
        loaded.with_profile("fast", 1e9, data=X)


def test_a_profile_that_is_replaced_loses_its_figure(model):
    again = copy.deepcopy(quickest(model)).with_profile("fast", 1e9)
    assert again.assess("fast") == model.assess(8)


def test_quantize_warns_only_of_what_it_was_asked_for(model):
    assert model.assess(1).verdict != "usable"
    with warnings.catch_warnings(action="error"):
        bitdial.quantize(GRAPH, X, bits=(8,))
    with pytest.warns(BitdialWarning) as caught:
        narrow = bitdial.quantize(GRAPH, X, bits=(8, 1))
    assert diagnose(narrow, 1) in [str(each.message) for each in caught]
    assert caught[0].filename == __file__


def test_a_costly_model_stops_early_only_where_the_verdict_is_clear(model, monkeypatch):
    monkeypatch.setattr(measuring, "FREE_WORK", 0)
    brief = bitdial.Model.of(measuring.with_agreement(model, GRAPH, (X,)))
    assert (brief.assess(8).agreement.samples, brief.assess(7).agreement.samples) == (64, 16)
    assert [brief.assess(n).verdict for n in range(1, 9)] == [model.assess(n).verdict for n in range(1, 9)]


def test_a_cascade_leaves_out_what_has_collapsed(model):
    ruined = replace(model, agreement={8: 1, 4: 0.95, 2: 0.3}, prepared=(8, 4, 2))
    chosen = ruined.with_cascade("quick", X, loss=0.25, config="tiny").cascades["quick"]
    assert {check.bits for check in chosen.checks} <= {4, 8}
    with pytest.raises(BitdialError, match=r"needs two widths.*collapsed at 2 bits"):
        ruined.with_cascade("quick", X, bits=(8, 2))


def test_a_report_marks_what_has_collapsed(model, tmp_path):
    ruined = replace(model, agreement={8: 1, 4: 0.3})
    for x in None, np.array(X[:8]):
        with warnings.catch_warnings(action="error"):
            figures = bitdial.write_report(ruined, tmp_path / "r.html", x, bits=(8, 4), device="golden")
        assert [each.collapsed for each in figures.settings] == [False, True]
        assert (tmp_path / "r.html").read_text().count(">collapsed<") == 1
