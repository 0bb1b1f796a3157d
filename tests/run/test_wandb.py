import shutil
from pathlib import Path
from unittest import mock

from tests.support import run, stop_after


def test_a_resumed_run_keeps_its_id_and_a_repeated_one_gets_another(small):
    def init(id, dir, **options):
        ids.append(id or f"new{len(ids)}")
        Path(dir, "wandb", f"run-20260101_12000{len(ids)}-{ids[-1]}").mkdir(parents=True)
        return remote

    ids = []
    remote = mock.Mock()
    values = small | {"wandb": "project", "max_steps": 3, "val_bytes": 500, "out": "run"}
    with mock.patch("wandb.init", init):
        stop_after(1, values)
        run(values)
        shutil.rmtree("run")
        run(values)
    assert ids == ["new0", "new0", "new2"]
    assert [call.kwargs["exit_code"] for call in remote.finish.call_args_list] == [1, 0, 0]
