"""Which slot of the KV store holds which token, for every prefix that is cached.

It is a trie of tokens under each salt. Nothing in it records which weights computed an entry, so
after a sync an old salt goes on serving old KV, exactly as in vLLM.
"""

from collections import OrderedDict


class Node:
    """One token after one prefix. It is safe from eviction while it or a descendant is pinned."""

    __slots__ = ("children", "key", "parent", "pins", "slot")

    def __init__(self, parent: "Node | None", key: object, slot: int) -> None:
        self.parent = parent
        self.key = key  # a token, an image's name, or the salt for the node above a sequence's first token
        self.slot = slot
        self.children: dict[object, Node] = {}
        self.pins = 0


class PrefixCache:
    def __init__(self, slots: int) -> None:
        self._top = Node(None, None, -1)
        self._top.pins = 1
        self.evictions = 0
        self._unused = iter(range(slots))
        self._evictable: OrderedDict[Node, None] = OrderedDict()  # unpinned leaves, next victim first

    def open(self, salt: str | None) -> Node:
        """Pin the empty prefix under `salt`."""
        node = self._top.children.get(salt)
        if node is None:
            node = self._top.children[salt] = Node(self._top, salt, -1)
        node.pins += 1
        return node

    def follow(self, tip: Node, token: int | str) -> Node | None:
        """Move a pin from `tip` to its cached child, if there is one."""
        child = tip.children.get(token)
        if child is not None:
            self._evictable.pop(child, None)
            child.pins += 1
            tip.pins -= 1
        return child

    def grow(self, tip: Node, token: int | str) -> Node | None:
        """Move a pin from `tip` to a new child, whose KV the caller computes. None if all is pinned."""
        if (slot := next(self._unused, None)) is None and (slot := self._evict()) is None:
            return None
        tip.children[token] = Node(tip, token, slot)
        return self.follow(tip, token)

    def release(self, tip: Node) -> None:
        tip.pins -= 1
        self._retire(tip)

    def _retire(self, node: Node) -> bool:
        if node.pins or node.children:
            return False
        if node.parent is self._top:
            del self._top.children[node.key]
            return False
        self._evictable[node] = None
        return True

    def _evict(self) -> int | None:
        """Returns the slot that it freed."""
        if not self._evictable:
            return None
        self.evictions += 1
        node, _ = self._evictable.popitem(last=False)
        assert node.parent is not None
        del node.parent.children[node.key]
        if self._retire(node.parent):
            self._evictable.move_to_end(node.parent, last=False)
        return node.slot
