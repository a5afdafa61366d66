"""Providers for Ray's autoscaler. Its own is named as an external one, since its wheel lacks that one's defaults."""

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class Working(FakeMultiNodeProvider):
    pass


class NoQuota(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *_):
        raise RuntimeError("the GPU quota is 0")
