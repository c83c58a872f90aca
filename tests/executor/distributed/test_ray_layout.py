import pytest

from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError
from octavo.executor.distributed.ray_layout import lay_out

GPUS, CORES = {"CPU": 64.0, "GPU": 8.0}, {"CPU": 64.0}


def bundles(total, free=None, tp=1, pp=1, **settings):
    arguments = EngineArgs("model", tensor_parallel_size=tp, pipeline_parallel_size=pp, **settings)
    return lay_out(arguments, arguments.rank_count, total, free or total).bundles(arguments.rank_count)


@pytest.mark.parametrize(
    ("nodes", "settings", "expected"),
    [
        ([GPUS, GPUS], {"tp": 8, "pp": 2}, [{"GPU": 8}] * 2),
        ([GPUS, GPUS], {"tp": 16}, [{"GPU": 1}] * 16),
        # Two groups of three fit on each node, and the fifth has to straddle.
        ([GPUS, GPUS], {"tp": 3, "pp": 5}, [{"GPU": 1}] * 15),
        ([CORES, GPUS], {"tp": 2, "data_parallel_size": 2}, [{"GPU": 2}] * 2),
        ([GPUS], {"tp": 2, "device": "cpu"}, [{"CPU": 64}]),
        ([GPUS], {"pp": 2, "backend": "reference"}, [{"CPU": 32}] * 2),
        ([CORES, CORES], {"pp": 2}, [{"CPU": 64}] * 2),
        ([CORES, CORES], {"tp": 2}, [{"CPU": 64}]),
        ([CORES, CORES], {"tp": 2, "num_threads": 48}, [{"CPU": 48}] * 2),
        ([{"CPU": 1.0}, {"CPU": 1.0}, {}], {"tp": 2}, [{"CPU": 1}] * 2),
    ],
)
def test_a_tensor_group_stays_on_one_node_where_it_can(nodes, settings, expected):
    assert bundles(nodes, **settings) == expected


def test_ranks_take_what_is_free_and_else_wait_for_the_rest():
    assert bundles([CORES], free=[{"CPU": 10.5}], pp=2) == [{"CPU": 5}] * 2
    assert bundles([GPUS], free=[CORES], tp=2) == [{"GPU": 2}]


@pytest.mark.parametrize(
    ("nodes", "settings", "message"),
    [
        ([GPUS, CORES], {"tp": 8, "pp": 2}, "16 ranks with a GPU each.* number 8, 0"),
        ([CORES], {"pp": 2, "num_threads": 33}, "2 ranks with 33 CPUs each.*--num-threads"),
        ([{}], {}, "with a CPU each"),
        ([CORES], {"device": "cuda"}, "no GPUs.*--device"),
        ([CORES], {"backend": "cuda"}, "no GPUs.*--backend"),
        ([GPUS], {"device": "cuda:1"}, "Ray hands out the GPUs"),
    ],
)
def test_a_split_that_can_never_fit_is_refused(nodes, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        bundles(nodes, **settings)
