//! Makes all the edits that a plan needs, in memory.

use super::{agent, containerd, ecr, hosts, journal::Journal, leftovers, plan::Plan, stock, units};
use crate::node::{
    Error, Notes,
    host::{
        AGENT, SOCI,
        files::Files,
        installation::Installation,
        layout::{AGENT_CONFIG, CA_FILE},
    },
};

/// Undoes any earlier plan and applies `plan`. With no plan, the files return to their original state.
pub fn prepare(plan: Option<&Plan>, files: &mut Files) -> Result<Notes, Error> {
    let mut notes = Notes::new();
    Journal::load(files)?.undo(files)?;
    if files.exists(AGENT_CONFIG) {
        files.restore(AGENT_CONFIG, None);
    }
    let unused = [AGENT, SOCI].into_iter().filter(|&name| plan.and_then(Plan::snapshotter) != Some(name));
    leftovers::remove(files, &Vec::from_iter(unused))?;
    let Some(plan) = plan else { return Ok(notes) };
    if let Some(pem) = &plan.ca {
        files.put(CA_FILE, pem)?;
    }
    containerd::configure(plan, files)?;
    hosts::point_names(plan, files, &mut notes)?;
    match (&plan.agent, plan.snapshotter()) {
        (Some(own), _) => agent::configure(plan, own, files, &mut notes)?,
        (None, Some(_)) => stock::configure(plan, files, &mut notes)?,
        (None, None) => {}
    }
    if plan.snapshotter().is_some() {
        ecr::configure(plan, files, &mut notes)?;
    }
    if plan.reapplies || Installation::of(files).rancher.is_some() {
        units::reapply(files, &plan.arguments())?;
    }
    Ok(notes)
}
