"""Writes down what a release offers. pytest runs it, for the sake of its namespaces."""

from tests.compatibility.interface import RECORDINGS, offered


def test_record(release, start_release):
    facts = offered(start_release)
    assert {fact.split()[0] for fact in facts} >= {"route", "command", "setting", "metric", "hook"}
    (RECORDINGS / f"{release.name}.txt").write_text("".join(f"{x}\n" for x in sorted(facts)))
