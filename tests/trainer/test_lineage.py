import pytest

from trainer.run_folder.versions import lineage_after, version_path

OURS, FROM_A_FAST_CLOCK = "000000000010000", "fff000000000000"


@pytest.mark.parametrize(
    ("published", "seen", "untouched", "goes_on"),
    [
        (3, (OURS, 3), True, True),
        (2, (OURS, 2), True, True),  # stopped between an update and its publishing
        (4, (OURS, 3), True, False),
        (3, (OURS, 4), True, False),
        (3, (FROM_A_FAST_CLOCK, 3), True, False),  # Redis is at the same step, with other weights
        (3, ("", 0), True, False),
        (3, (OURS, 3), False, False),
    ],
)
def test_a_lineage_goes_on_only_if_nothing_later_can_have_been_seen(
    tmp_path, published, seen, untouched, goes_on
):
    version_path(tmp_path, OURS, published).mkdir(parents=True)
    lineage = lineage_after(tmp_path, OURS, 3, seen, untouched=untouched)
    assert lineage == OURS if goes_on else lineage > max(OURS, seen[0])
