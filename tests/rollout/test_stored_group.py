"""The pickled form of a `PartialGroup`."""

import io
import pickle

import pytest

from rollout import PartialGroup, stored_group
from tests.utils.stored_data import DATA_DIRECTORY


class NameRecordingUnpickler(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.imported_names = set()

    def find_class(self, module_name, name):
        self.imported_names.add(f"{module_name}.{name}")
        return super().find_class(module_name, name)


@pytest.fixture
def legacy_groups():
    return pickle.loads((DATA_DIRECTORY / "partial-groups-0.2.0.pickle").read_bytes())


@pytest.fixture
def new_groups(engine):
    token_limits = [{"max_new_tokens": 2}, {"max_new_tokens": 200}]
    sampling = {"top_k": 5, "logit_bias": {3: -1.0}, "stop": ["never"], "ignore_eos": True}
    batch = engine.rollout(
        [[1], [2]], token_limits, enough=1, return_kept_set=True, return_entropy=True, **sampling
    )
    return batch.unfinished


@pytest.mark.parametrize("groups_fixture", ["legacy_groups", "new_groups"])
def test_pickle_names_only_the_public_class_and_preserves_every_field(request, groups_fixture):
    groups = request.getfixturevalue(groups_fixture)
    unpickler = NameRecordingUnpickler(pickle.dumps(groups))
    loaded_groups = unpickler.load()
    assert unpickler.imported_names == {"rollout.PartialGroup"}
    assert len(loaded_groups) > 0
    assert all(type(group) is PartialGroup for group in loaded_groups)
    assert repr(loaded_groups) == repr(groups)


def test_unknown_format_version_is_rejected(legacy_groups, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stored_group, "FORMAT_VERSION", 99)
        data = pickle.dumps(legacy_groups)
    with pytest.raises(ValueError, match=r"PartialGroup.*format_version=99"):
        pickle.loads(data)
