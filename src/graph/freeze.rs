//! Excludes layers from training.

use super::{Affine, Graph, Op, ParamRole, Pointwise};

/// Stands for every layer but the head.
const BACKBONE: &str = "backbone";

impl Graph {
    /// Freezes the parameters and the batch norm statistics of each node up to the last one under the name
    /// `last_layer`, such as `layer2` or `layer2.0`. An empty name freezes nothing. Returns `false` for an unknown name.
    #[must_use]
    pub fn freeze_through(&mut self, last_layer: &str) -> bool {
        let is_under_name = |name: &str| name.strip_prefix(last_layer).is_some_and(|rest| rest.starts_with('.'));
        let is_match = |op: &Op| last_layer == BACKBONE || op.params().any(|id| is_under_name(&self.param(id).name));
        let Some(last_index) = self.nodes.iter().rposition(is_match) else { return last_layer.is_empty() };
        for id in self.nodes[..=last_index].iter().flat_map(Op::params) {
            self.params[id.0].role = ParamRole::Frozen;
        }
        freeze_norms(&mut self.nodes[..=last_index]);
        true
    }

    /// Makes every batch norm train on its running statistics.
    pub fn freeze_statistics(&mut self) {
        freeze_norms(&mut self.nodes);
    }

    pub fn has_frozen_statistics(&self) -> bool {
        let is_frozen =
            |op: &Op| matches!(op, Op::Pointwise(Pointwise { affine: Affine::BatchNorm(norm), .. }) if norm.is_frozen);
        self.nodes.iter().any(is_frozen)
    }

    /// Names that [`freeze_through`](Self::freeze_through) takes, in the network's order.
    pub fn list_freezable_layers(&self) -> Vec<String> {
        let get_prefix = |name: &str| {
            let mut parts = name.split('.');
            let first = parts.next().unwrap_or_default();
            match parts.next() {
                Some(index) if ["units", "layers"].contains(&first) => format!("{first}.{index}"),
                _ => first.into(),
            }
        };
        let params = self.nodes.iter().flat_map(Op::params);
        let mut names: Vec<_> = params.map(|id| get_prefix(&self.param(id).name)).chain([BACKBONE.into()]).collect();
        names.dedup();
        names
    }
}

fn freeze_norms(nodes: &mut [Op]) {
    for op in nodes {
        if let Op::Pointwise(Pointwise { affine: Affine::BatchNorm(norm), .. }) = op {
            norm.is_frozen = true;
        }
    }
}
