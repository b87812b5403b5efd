//! Writes the units by which systemd runs `node-config` again.

use crate::node::{
    Error,
    host::{
        files::Files,
        layout::UNITS,
        services::{Service, systemctl},
    },
};

const USUAL_PROGRAM: &str = "/usr/local/bin/soci-proxy";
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

/// Has `node-config` run with these arguments before each start of containerd, whose config EKS rewrites at each boot.
pub fn reapply(files: &mut Files, arguments: &str) -> Result<(), Error> {
    let text = format!("[Service]\nExecStartPre=-{} node-config --no-restart {arguments}\n", own_program(files));
    files.put(&format!("{UNITS}/{}.d/soci-proxy-reapply.conf", Service::Containerd.unit()), &text)
}

/// Has systemd run `node-config` with these arguments until it succeeds: now, every ten seconds, and at the next boot
/// before the kubelet. `None` cancels that. Returns whether anything changed. The journal does not record these files.
pub fn finish_later(files: &Files, arguments: Option<&str>) -> Result<bool, Error> {
    let [containerd, kubelet] = [Service::Containerd, Service::Kubelet].map(Service::unit);
    let unit = arguments.map(|arguments| {
        format!(
            "[Unit]\nDescription=Ends lazy starts on this node, once no lazy container runs\n\
             After={containerd}\nBefore={kubelet}\nStartLimitIntervalSec=0\n\n\
             [Service]\nType=oneshot\nExecStart={} node-config --fail-if-pending {arguments}\n\
             Environment=HOME=/root\nRestart=on-failure\nRestartSec=10\n",
            own_program(files)
        )
    });
    let wanted = arguments.map(|_| format!("[Unit]\nWants={FINISH_UNIT}\n"));
    let mut is_changed = false;
    for (path, text) in
        [(format!("{UNITS}/{FINISH_UNIT}"), unit), (format!("{UNITS}/{containerd}.d/soci-proxy-finish.conf"), wanted)]
    {
        is_changed |= files.replace(&path, text.as_deref(), 0o644)?;
    }
    if is_changed {
        systemctl(&["daemon-reload"])?;
        arguments.map_or(Ok(()), |_| systemctl(&["start", "--no-block", FINISH_UNIT]))?;
    }
    Ok(is_changed)
}
