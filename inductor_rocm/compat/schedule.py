"""Join nodes of Inductor's scheduler that it would not fuse by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch._inductor import config, ir
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import FusedSchedulerNode, OutputNode, SchedulerNode
from torch._inductor.virtualized import V

Pass = Callable[[], None]


def around_fusion(scheduler: Any, before: Pass, after: Pass) -> None:
    """Both passes may change `scheduler.nodes`. Inductor's options for this are left to users."""
    fuse = scheduler.fuse_nodes

    def fuse_nodes(_: Sequence[Any]) -> list[Any]:
        before()
        scheduler.nodes = fuse(scheduler.nodes)
        after()
        return scheduler.nodes

    if "fuse_nodes" not in vars(scheduler):  # a graph has a scheduling for each device
        scheduler.fuse_nodes = fuse_nodes


def local_buffers(scheduler: Any, nodes: Sequence[Any]) -> set[str]:
    """Those outputs of some nodes that nothing else uses."""
    operations = {node.get_name() for node in nodes}
    return {
        name
        for node in nodes
        for name in node.get_buffer_names()
        if name in V.graph.removed_buffers
        or scheduler.can_buffer_be_removed_through_fusion(name, operations)
    }


def combines_kernels() -> bool:
    """Whether the user has Inductor put independent kernels into one launch."""
    return config.combo_kernels


def is_loop(node: Any) -> bool:
    """Whether it is a kernel of elementwise loops and reductions, and no template."""
    if type(node) not in (SchedulerNode, FusedSchedulerNode) or node.is_template():
        return False
    kinds = (type(getattr(each.node, "data", None)) for each in node.get_nodes())
    return all(issubclass(kind, ir.Pointwise | ir.Reduction) for kind in kinds)


def loaded_names(node: Any) -> list[str]:
    """The buffers whose elements a node reads. Those that it only overwrites are not among them."""
    if node.is_template():
        return [operand.get_name() for operand in node.node.inputs]
    return [each.name for each in node.read_writes.reads if isinstance(each, MemoryDep)]


class Schedule:
    """A scheduler's nodes while they are being fused. A kernel is a node, or several joined."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    @property
    def kernels(self) -> list[Any]:
        return self._scheduler.nodes

    def _kernel_of(self, node: Any) -> Any:
        return self._scheduler.name_to_fused_node[node.get_first_name()]

    def producer(self, buffer_name: str) -> Any:
        """The kernel that writes a buffer, or None for an input of the graph."""
        buffer = self._scheduler.name_to_buf.get(buffer_name)
        return buffer and self._scheduler.name_to_fused_node.get(buffer.defining_op_name())

    def users(self, kernel: Any) -> list[Any]:
        """The kernels that must wait for it, in the order of the program."""
        users = (user.node for buffer in kernel.get_outputs() for user in buffer.users)
        live = self._scheduler.name_to_fused_node
        nodes = (n for n in users if not isinstance(n, OutputNode) and n.get_name() in live)
        return sorted({*map(self._kernel_of, nodes)} - {kernel}, key=lambda each: each.min_order)

    def local_buffers(self, nodes: Sequence[Any]) -> set[str]:
        return local_buffers(self._scheduler, nodes)

    def memory(self, buffer_names: Iterable[str]) -> set[str]:
        """The buffers, with all those that they overwrite or are views of."""
        found, pending = set(), list(buffer_names)
        while pending:
            found.add(name := pending.pop())
            if buffer := self._scheduler.name_to_buf.get(name):
                pending += {*buffer.get_aliases(), *buffer.get_mutations()} - found
        return found

    def can_join(self, first: Any, second: Any) -> bool:
        """Whether no other kernel has to run between the two, and both belong to one stream."""
        for one, other in ((first, second), (second, first)):
            between = {self.producer(each.name) for each in other.unmet_dependencies} - {one, None}
            if any(each.ancestors & one.get_operation_names() for each in between):
                return False
        places = [[table.get(each) for table in self._places] for each in (first, second)]
        is_beside = places[0] == places[1] and first.get_device() == second.get_device()
        return is_beside and not self._scheduler.will_fusion_create_cycle(first, second)

    def follows_each_element(self, kernel: Any, user: Any) -> bool:
        """Whether `user` is elementwise, and reads a kernel's results where they are written."""
        is_alike = is_loop(user) and not user.is_reduction() and user.group == kernel.group
        return is_alike and self._scheduler.can_fuse_vertical(kernel, user)

    def are_apart(self, one: Any, other: Any) -> bool:
        """Whether they can be joined, and neither waits for the other."""
        waits = one.ancestors & other.get_operation_names() or (
            other.ancestors & one.get_operation_names()
        )
        return not waits and self.can_join(one, other)

    @property
    def _places(self) -> list[dict[Any, Any]]:
        """Each node's stream and memory pool, in those versions of PyTorch that have them."""
        return [getattr(self._scheduler, f"node_to_{what}", {}) for what in ("stream", "mempool")]

    def join(self, kernels: Sequence[Any], at: Any) -> Any:
        """Make one kernel of several, in the place of the one `at`."""
        scheduler, nodes = self._scheduler, [n for each in kernels for n in each.get_nodes()]
        joined = FusedSchedulerNode(scheduler, nodes)
        scheduler.name_to_fused_node.update({node.get_name(): joined for node in nodes})
        for table in self._places:
            table[joined] = table.get(at)
        others = set(kernels) - {at}
        scheduler.nodes = [joined if x is at else x for x in scheduler.nodes if x not in others]
        return joined

    def sort(self) -> None:
        self._scheduler.nodes = self._scheduler.topological_sort_schedule(self._scheduler.nodes)
