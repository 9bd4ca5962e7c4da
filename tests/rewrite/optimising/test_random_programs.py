import fuzz


def first_seeds(count, wanted):
    cases = map(fuzz.Case.of, range(2000))
    return [case.seed for case in cases if case.route != "inductor" and wanted(case)][:count]


def test_small_programs_behave_as_in_torch():
    assert not list(fuzz.failures(first_seeds(24, lambda case: not case.large)))


def test_tied_entries_of_a_sort_get_torchs_gradients():
    fuzz.survives(1108)


def test_a_padded_convolution_under_autocast():
    fuzz.survives(4177)


def test_large_programs_behave_as_in_torch():
    seeds = first_seeds(4, lambda case: case.large and case.route in ("torch", "default"))
    for seed in seeds:
        fuzz.survives(seed)
