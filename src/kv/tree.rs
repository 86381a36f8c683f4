//! The prefix tree: a node per page of tokens, found by comparing the tokens themselves.
//!
//! Below a scope's root, only a node with a whole page of tokens has children.
//! Siblings are sorted, so those that share the longest start
//! with some tokens lie next to where those tokens would go.

use std::cell::Cell;

use super::chunked::Chunked;
use super::pages::PageId;

/// Siblings examined on each side when the nearest lack a page.
const NEIGHBOURS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeId(u32);

impl NodeId {
    const ROOT: Self = Self(0);
}

/// What keys and values depend on besides their tokens: an adapter and its scale. Scopes share no pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Scope(pub [u32; 4]);

impl Scope {
    pub const PLAIN: Self = Self([0; 4]);
}

#[derive(Default)]
struct Node {
    parent: Option<NodeId>,
    tokens: Vec<u32>,
    /// One per cache group, and then those of a recurrent state.
    pages: Vec<Option<PageId>>,
    children: Vec<NodeId>,
}

impl Node {
    fn is_useless(&self) -> bool {
        self.children.is_empty() && self.pages.iter().all(Option::is_none)
    }
}

pub struct PrefixTree {
    nodes: Chunked<Node>,
    unused: Chunked<NodeId>,
    groups: usize,
    /// Siblings that searches have looked at. Among thousands, each is a cache miss.
    comparisons: Cell<u64>,
}

pub fn common_len(a: &[u32], b: &[u32]) -> usize {
    let whole = a.chunks_exact(16).zip(b.chunks_exact(16)).take_while(|(a, b)| a == b).count() * 16;
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

impl PrefixTree {
    pub fn new(groups: usize) -> Self {
        let mut nodes = Chunked::default();
        nodes.push(Node::default());
        Self { nodes, unused: Chunked::default(), groups, comparisons: Cell::new(0) }
    }

    pub fn comparisons(&self) -> u64 {
        self.comparisons.get()
    }

    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }

    fn search(&self, parent: NodeId, tokens: &[u32]) -> Result<usize, usize> {
        let children = &self.node(parent).children;
        self.comparisons.set(self.comparisons.get() + 1 + u64::from(children.len().max(1).ilog2()));
        children.binary_search_by(|&child| self.node(child).tokens[..].cmp(tokens))
    }

    /// The node that a scope's first pages hang from: a child of the root, with the scope in place of tokens.
    pub fn root(&self, scope: Scope) -> Option<NodeId> {
        self.child(NodeId::ROOT, &scope.0)
    }

    pub fn insert_root(&mut self, scope: Scope) -> NodeId {
        self.insert(NodeId::ROOT, &scope.0)
    }

    pub fn child(&self, parent: NodeId, tokens: &[u32]) -> Option<NodeId> {
        self.search(parent, tokens).ok().map(|index| self.node(parent).children[index])
    }

    /// The child that shares most of `tokens` and, if a group is given, has its page; and how many it shares.
    pub fn longest_match(&self, parent: NodeId, tokens: &[u32], group: Option<usize>) -> Option<(NodeId, usize)> {
        let (before, after) = self.node(parent).children.split_at(self.search(parent, tokens).unwrap_or_else(|at| at));
        let usable = |child: &&NodeId| group.is_none_or(|group| self.page(**child, group).is_some());
        let nearest = [before.iter().rev().take(NEIGHBOURS).find(usable), after.iter().take(NEIGHBOURS).find(usable)];
        let matches = nearest.into_iter().flatten().map(|&child| (child, common_len(&self.node(child).tokens, tokens)));
        matches.max_by_key(|&(_, len)| len)
    }

    /// The children whose tokens start `tokens`, with their lengths, longest first.
    pub fn starts(&self, parent: NodeId, mut tokens: &[u32]) -> impl Iterator<Item = (NodeId, usize)> {
        std::iter::from_fn(move || {
            loop {
                let at = self.search(parent, tokens).map_or_else(|at| at.checked_sub(1), Some)?;
                let child = self.node(parent).children[at];
                let shared = common_len(&self.node(child).tokens, tokens);
                if shared == self.node(child).tokens.len() {
                    tokens = &tokens[..shared - 1];
                    return Some((child, shared));
                }
                // A start of the tokens that is longer than this would have sorted after that child.
                tokens = &tokens[..shared];
            }
        })
    }

    pub fn page(&self, node: NodeId, group: usize) -> Option<PageId> {
        self.node(node).pages[group]
    }

    pub fn set_page(&mut self, node: NodeId, group: usize, page: Option<PageId>) {
        self.nodes[node.0 as usize].pages[group] = page;
    }

    /// The child with exactly these tokens, made if need be. Prune it if it gets neither pages nor children.
    pub fn insert(&mut self, parent: NodeId, tokens: &[u32]) -> NodeId {
        let index = match self.search(parent, tokens) {
            Ok(index) => return self.node(parent).children[index],
            Err(index) => index,
        };
        let id = self.unused.pop().unwrap_or_else(|| {
            self.nodes.push(Node { pages: vec![None; self.groups], ..Node::default() });
            NodeId(self.nodes.len() as u32 - 1)
        });
        let node = &mut self.nodes[id.0 as usize];
        node.parent = Some(parent);
        tokens.clone_into(&mut node.tokens);
        self.nodes[parent.0 as usize].children.insert(index, id);
        id
    }

    /// Removes the node, and then its ancestors, while they have neither pages nor children.
    pub fn prune(&mut self, mut id: NodeId) {
        while let Some(parent) = self.node(id).parent.filter(|_| self.node(id).is_useless()) {
            let index = self.search(parent, &self.node(id).tokens).expect("a node is among its parent's children");
            self.nodes[parent.0 as usize].children.remove(index);
            self.nodes[id.0 as usize].parent = None;
            self.unused.push(id);
            id = parent;
        }
    }

    /// Panics if a node should have been pruned; returns how many pages the tree names.
    #[cfg(feature = "internals")]
    pub fn audit(&self) -> usize {
        let live = || self.nodes.iter().filter(|node| node.parent.is_some());
        assert!(live().all(|node| !node.is_useless()), "a node leaked");
        assert_eq!(live().count() + self.unused.len() + 1, self.nodes.len());
        live().flat_map(|node| node.pages.iter().flatten()).count()
    }
}
