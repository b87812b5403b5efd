//! Writes the units by which systemd runs `node-config` again.

use crate::node::{
    Error,
    host::{
        files::Files,
        installation::Installation,
        layout::UNITS,
        services::{Service, reload_units, systemctl},
    },
};

const USUAL_PROGRAM: &str = "/usr/local/bin/soci-proxy";
const REAPPLY_SCRIPT: &str = "/etc/soci-proxy/reapply.sh";
const FINISH_SCRIPT: &str = "/etc/soci-proxy/finish.sh";
const FINISH_UNIT: &str = "soci-proxy-finish.service";

/// Whether a path can stand in a unit or a script without quotes.
pub fn is_plain(path: &str) -> bool {
    path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte))
}

/// The path by which units run soci-proxy: the installed program, or else the running one. If neither is known, or the
/// path would need quoting, it is `USUAL_PROGRAM`.
pub fn own_program(files: &Files) -> String {
    let running = std::env::current_exe().ok().and_then(|path| path.into_os_string().into_string().ok());

    let found = files.program("soci-proxy").or(running.filter(|_| files.is_this_host()));
    found.filter(|path| is_plain(path)).unwrap_or(USUAL_PROGRAM.into())
}

/// A script that runs `node-config`. Units run that, so that other arguments need no reload of systemd, and so that a unit
/// which systemd still remembers does nothing once the script has gone.
fn script(files: &Files, arguments: &str) -> String {
    format!("set -f\nexec {} node-config {arguments}\n", own_program(files))
}

/// Has `node-config` run with these arguments at each start of containerd. EKS rewrites its config at each boot, before
/// that start. k3s and RKE2 rewrite the registries' settings during it.
pub fn reapply(files: &mut Files, arguments: &str) -> Result<(), Error> {
    let Installation { unit, rancher, .. } = Installation::of(files);
    files.put(REAPPLY_SCRIPT, &script(files, &format!("--no-restart {arguments}")))?;
    let text =
        format!("[Service]\nExecStart{}=-/bin/sh {REAPPLY_SCRIPT}\n", if rancher.is_some() { "Post" } else { "Pre" });
    files.put(&format!("{UNITS}/{unit}.d/soci-proxy-reapply.conf"), &text)
}

/// Has systemd run `node-config` with these arguments until it succeeds: now, every ten seconds, and at the next boot
/// before the kubelet. `None` cancels that. Returns whether anything changed. The journal does not record these files.
pub fn finish_later(files: &Files, arguments: Option<&str>) -> Result<bool, Error> {
    let [containerd, kubelet] = [Service::Containerd, Service::Kubelet].map(Service::unit);
    let unit = format!(
        "[Unit]\nDescription=Ends lazy starts on this node, once no lazy container runs\n\
         After={containerd}\nBefore={kubelet}\nConditionPathExists={FINISH_SCRIPT}\nStartLimitIntervalSec=0\n\n\
         [Service]\nType=oneshot\nExecStart=/bin/sh {FINISH_SCRIPT}\n\
         Environment=HOME=/root\nRestart=on-failure\nRestartSec=10\n"
    );
    let wanted = format!("[Unit]\nWants={FINISH_UNIT}\n");
    let command = arguments.map(|arguments| script(files, &format!("--fail-if-pending {arguments}")));
    let is_changed = files.replace(FINISH_SCRIPT, command.as_deref(), 0o644)?;
    let mut has_other_units = false;
    for (name, text) in [(FINISH_UNIT.into(), unit), (format!("{containerd}.d/soci-proxy-finish.conf"), wanted)] {
        has_other_units |= files.replace(&format!("{UNITS}/{name}"), arguments.and(Some(&text)), 0o644)?;
    }
    if has_other_units {
        reload_units()?;
    }
    if is_changed && arguments.is_some() {
        systemctl(&["start", "--no-block", FINISH_UNIT])?;
    }
    Ok(is_changed)
}
