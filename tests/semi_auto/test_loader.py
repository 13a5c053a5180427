import pytest
import torch
from support.eager import refusal, whole
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import meshwright as mw
from meshwright import Replicate, Shard
from meshwright.job.simulator import simulate


class Numbered:
    def __init__(self, size=11):
        self.size, self.read = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return torch.full((2,), float(index)), index


def labels_of(loader):
    return [whole(labels).tolist() for _, labels in loader]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_each_rank_loads_only_its_rows_of_rank_0s_batches(workers, num_workers):
    def script():
        mesh, data = mw.init_mesh(dp=2, tp=2).get_mesh_with_dim("tp"), Numbered()
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        options = {"batch_size": 5, "shuffle": True, **(options if num_workers else {})}
        torch.manual_seed(0)
        plain = DataLoader(Numbered(), **options)
        expected = labels_of(plain) + labels_of(plain)
        torch.manual_seed(mesh.rank)
        loader = mw.shard_dataloader(DataLoader(data, **options), mesh, shard_dims="dp")
        assert labels_of(loader) + labels_of(loader) == expected
        assert len(loader) == 3
        mine = [row for rows in expected for row in (rows[:3], rows[3:])[mesh.rank // 2]]
        assert data.read == ([] if num_workers else mine)
        assert next(iter(loader))[0].placements == (Replicate(), Shard(0))

    workers(4).run(script)


def test_items_go_to_their_own_stages_and_a_middle_stage_loads_nothing():
    def script(mesh):
        data = Numbered(4)
        loader = mw.shard_dataloader(DataLoader(data, 4), [mesh[0], mesh[2]], shard_dims="dp")
        ((inputs, labels),) = loader
        assert (inputs.process_mesh, labels.process_mesh) == (mesh[0], mesh[2])
        assert whole(inputs)[:, 0].tolist() == whole(labels).tolist() == [0, 1, 2, 3]
        return data.read

    assert simulate({"pp": 3, "dp": 2}, script) == [[0, 1], [2, 3], [], [], [0, 1], [2, 3]]


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("stop", [0, 2, 3, 4])
def test_a_saved_position_resumes_on_another_mesh(stop, own_generator):
    def build(mesh, seed):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        source = DataLoader(Numbered(), 4, shuffle=True, generator=generator)
        loader = mw.shard_dataloader(source, mesh, shard_dims="dp")
        return loader, (whole(labels).tolist() for _ in range(9) for _, labels in loader)

    def unbroken(mesh):
        loader, stream = build(mesh, 0)
        for _ in range(stop):
            next(stream)
        return loader.state_dict(), [next(stream) for _ in range(5)]

    def resumed(mesh):
        loader, stream = build(mesh, 1)
        loader.load_state_dict(state)
        return [next(stream) for _ in range(5)]

    state, expected = simulate({"dp": 4}, unbroken)[0]
    assert simulate({"dp": 3}, resumed) == [expected] * 3


def test_parts_padded_to_different_lengths_give_the_one_device_batch():
    rows = [torch.ones(length) for length in (1, 2, 5, 3, 2, 1, 1, 4)]

    def script(mesh):
        source = DataLoader(rows, 4, collate_fn=lambda part: pad_sequence(part, batch_first=True))
        found = [whole(batch) for batch in mw.shard_dataloader(source, mesh, shard_dims=0)]
        torch.testing.assert_close(found, list(source))

    with pytest.warns(mw.MeshwrightWarning, match="every rank loads whole batches"):
        simulate({"dp": 2}, script)


def test_split_data_ends_when_the_longest_stream_does():
    def script(mesh):
        mine = [[[0, 1], [2], [3]], [[4], [5, 6, 7]]][mesh.rank]
        source = [{"x": torch.tensor(rows)} for rows in mine]
        loader = mw.shard_dataloader(source, mesh, shard_dims="dp", is_dataset_splitted=True)
        return [batch["x"].tolist() for batch in loader]

    assert simulate({"dp": 2}, script) == [[[0, 1, 4], [2, 5, 6, 7], [3]]] * 2


def test_dense_items_stay_plain_and_whole():
    def script(mesh):
        source = DataLoader(Numbered(3), 3)
        ((inputs, labels),) = mw.shard_dataloader(source, mesh, None, "dp", dense_tensor_idx=[1])
        return inputs.placements, type(labels), labels.tolist()

    assert simulate({"dp": 2}, script) == [((Shard(0),), torch.Tensor, [0, 1, 2])] * 2


def test_bad_loaders_raise_on_every_rank():
    def script(mesh):
        def load(source, meshes=mesh, **options):
            return lambda: list(mw.shard_dataloader(source, meshes, **options))

        own, data = [torch.tensor([mesh.rank])], Numbered()
        sampled = DataLoader(data, sampler=DistributedSampler(data, 4, mesh.rank))
        refusal(load(sampled, shard_dims="dp"), "DistributedSampler", "is_dataset_splitted")
        refusal(load(own, shard_dims="dp"), "rank 1", "different batches")
        refusal(load(own, shard_dims="dp", is_dataset_splitted=True), "rank 0 and rank 1", "same")
        refusal(load(own, is_dataset_splitted=True), "shard_dims")
        refusal(load(own, shard_dims="pp"), "no axis 'pp'")
        refusal(load(DataLoader(data), [mesh] * 3), "3 meshes")
        return refusal(load([{"x": torch.ones(1)}], input_keys=["y"]), "no item 'y'")

    assert all(simulate({"dp": 2, "tp": 2}, script))
