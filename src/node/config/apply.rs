//! Applies a plan to a host, in the way that what the host has now calls for.

use std::{fs::File, path::Path};

use super::{
    change::{Applied, HostChange},
    edits::prepare,
    journal::Journal,
    plan::{Plan, PullMode},
    stock::{STOCK_STAYS, check_programs, is_stock_set_up},
};
use crate::node::{
    Doing, Error,
    host::{
        AGENT, Host, SOCI,
        files::{Files, GKE_FOLDER, OWN_FOLDER},
        installation::Installation,
        kubernetes::OwnNode,
        layout::RUN_FOLDER,
        services::{Service, has_systemd, run_file},
    },
};

pub fn is_set_up(files: &Files) -> bool {
    Journal::load(files).is_ok_and(|journal| !journal.is_empty())
}

/// Waits for any other `node-config` on this host, and keeps the next one waiting until the file is closed.
pub fn take_turn() -> Result<File, Error> {
    let turn = run_file(&Path::new(RUN_FOLDER).join("node-config.lock"))?;
    turn.lock().map(|()| turn).doing("cannot wait for another node-config")
}

/// Applies `plan` to the host, replacing any earlier plan. With no plan, restores the host's original settings.
/// `replaced` lists the programs that the caller has just installed on the host.
pub async fn apply(plan: Option<&Plan>, root: &Path, may_restart: bool, replaced: &[String]) -> Result<Applied, Error> {
    let on_disk = Files::under(Some(root));
    let is_live = on_disk.is_this_host() && may_restart && has_systemd();
    let _turn = is_live.then(take_turn).transpose()?;
    if plan.is_some_and(|plan| plan.agent.is_some()) && is_stock_set_up(&on_disk) {
        return Err(STOCK_STAYS.into());
    }
    if is_live && plan.is_some() {
        check_restartable()?;
    }
    let mut files = on_disk.clone();
    let notes = prepare(plan, &mut files)?;
    plan.iter().try_for_each(|plan| check_programs(plan, &files))?;
    let (before, after) = (Host::of(on_disk)?, Host::of(files)?);
    let ending = ending(plan, &before, &after).filter(|_| before.files.is_this_host());
    let outcome = Applied { changed: replaced.into(), notes, ..Applied::default() };
    let mut change = HostChange { plan, before, after, outcome };
    match (is_live, ending) {
        (true, Some(AGENT)) => Box::pin(change.leave_agent()).await?,
        (true, Some(_)) => change.leave_stock().await?,
        (true, None) => change.write_and_restart().await?,
        (false, Some(snapshotter)) => change.leave_without_restart(snapshotter).await?,
        (false, None) => change.only_write()?,
    }
    if is_live && plan.is_none() && !change.outcome.removal_pending {
        [OWN_FOLDER, GKE_FOLDER].iter().for_each(|folder| drop(std::fs::remove_dir_all(folder)));
        OwnNode::clear_labels().await;
    }
    Ok(change.outcome)
}

/// Fails unless a restart of containerd's unit would restart containerd alone, with the config that is on the disk.
pub fn check_restartable() -> Result<(), Error> {
    let (Installation { unit, config, rancher, .. }, running) = (Installation::here(), Service::Containerd.process());
    match running.filter(|process| rancher.is_none() && !Service::Containerd.is_main(process)).map(|own| own.unit()) {
        Some(Some(_)) => Err(format!(
            "a program in {unit} starts containerd, and may rewrite {config}: run containerd as a service of its own"
        )
        .into()),
        Some(None) => Err("systemd does not run this containerd: add --no-restart, and restart it yourself".into()),
        None => Ok(()),
    }
}

/// The snapshotter with which the host is to stop starting images lazily. An earlier removal may have left only its data.
fn ending(plan: Option<&Plan>, before: &Host, after: &Host) -> Option<&'static str> {
    let has_data = |snapshotter| before.data_of(snapshotter).snapshots().exists();
    if !after.has_plugin(AGENT) && (before.has_plugin(AGENT) || has_data(AGENT)) {
        return Some(AGENT);
    }
    let ends_stock = match before.has_plugin(SOCI) {
        true => {
            is_set_up(&before.files)
                && is_stock_set_up(&before.files)
                && (before.starts_lazily() || !after.has_plugin(SOCI))
        }
        false => plan.is_none() && has_data(SOCI),
    };
    (ends_stock && plan.is_none_or(|plan| plan.pull != PullMode::Lazy)).then_some(SOCI)
}
