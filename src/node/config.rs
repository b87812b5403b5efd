//! Sets a host up, and undoes that. Each module here uses only those that are listed after it.
//!
//! - `apply` chooses between an ordinary `change` and `leaving` a snapshotter, which must `retire` its images.
//! - `edits` makes a `plan` into files in memory, which are printed, written, or wrapped as `user_data`.
//! - The other modules edit one program's files each, and the `journal` can `undo` their edits.

mod apply;

mod leaving;

mod change;

mod retire;

mod removal;

mod user_data;

mod edits;

mod leftovers;

mod agent;

mod stock;

mod ecr;

mod containerd;

mod full_pulls;

mod own_file;

mod mirrors;

mod hosts;

mod units;

mod journal;

mod undo;

mod edit;

mod plan;

use std::path::Path;

pub use self::{
    apply::apply,
    plan::{NodeTarget, Plan, PlanOptions},
};
pub(super) use self::{
    apply::{check_restartable, is_set_up, take_turn},
    edits::prepare,
    stock::{STOCK_STAYS, is_stock_set_up},
    units::finish_later,
};
use super::{Error, Notes, host::files::Files};

/// Returns what `node-config` prints: a platform's user data, or the files that the plan would change. Those files
/// start from the ones under `root`, or from nothing if there is no `root`.
pub fn render(plan: &Plan, root: Option<&Path>) -> Result<(String, Notes), Error> {
    let mut files = Files::under(root);
    // User data has the node run `node-config` for the agent, and keeps a mirror alone in case that fails.
    let runs_on_node = plan.target != NodeTarget::Host && plan.agent.is_some();
    let notes = prepare(Some(&if runs_on_node { plan.only_mirror() } else { plan.clone() }), &mut files)?;
    stock::check_version(plan, &files)?;
    let text = match plan.target {
        NodeTarget::Host => {
            Vec::from_iter(files.changes().map(|(path, change)| format!("# {path}\n{}", change.written))).join("\n")
        }
        NodeTarget::Al2023 => user_data::al2023(plan, &files),
        NodeTarget::Karpenter => user_data::karpenter(plan, &files),
        NodeTarget::Bottlerocket => user_data::bottlerocket(plan),
    };
    Ok((text, notes))
}
