//! Writes the systemd units that run the snapshotter and the agent. The units are not enabled: a drop-in for containerd
//! starts them with `Wants=`.

use std::fmt::Write;

use super::{
    Error, Notes, Plan,
    agent::AgentPlan,
    files::Files,
    plan::{CA_FOLDER, Way},
    services::{Service, systemctl},
};

/// Where the DaemonSet installs its programs. It avoids `/usr`, which is read-only on some hosts.
pub const OWN_FOLDER: &str = "/opt/soci-proxy";
pub const OWN_AGENT: &str = "/opt/soci-proxy/soci-proxy";
pub const OWN_SNAPSHOTTER: &str = "/opt/soci-proxy/soci-snapshotter-grpc";
const USUAL_PROGRAM: &str = "/usr/local/bin/soci-proxy";

/// An environment file that sets `HTTP_PROXY` to the proxy's URL with a random key, which identifies this run of the
/// snapshotter. Only root can read the file, and systemd deletes it when the snapshotter stops.
pub const KEY_FILE: &str = "/run/soci-proxy-snapshotter/environment";
const FETCH_SCRIPT: &str = "/etc/soci-proxy/fetch-agent.sh";
const FINISH_UNIT: &str = "soci-proxy-finish.service";
const UNITS: &str = "/etc/systemd/system";
const UNIT_FOLDERS: [&str; 4] =
    ["/usr/lib/systemd/system", "/usr/local/lib/systemd/system", "/run/systemd/system", UNITS];

/// The value of `NO_PROXY`. A credential helper inherits the snapshotter's environment, and must reach the instance
/// metadata and pod identity services directly.
const NOT_PROXIED: &str = "localhost,169.254.0.0/16,fd00:ec2::/32";
const SYSTEM_CERTIFICATES: &str = "/etc/ssl/certs:/etc/pki/tls/certs";

/// The paths where systemd looks for a service's unit, followed by the paths of its drop-ins.
pub fn files_of(files: &Files, service: Service) -> Vec<String> {
    let units = UNIT_FOLDERS.map(|folder| format!("{folder}/{}", service.unit()));
    units.iter().cloned().chain(units.iter().flat_map(|unit| files.list(&format!("{unit}.d")))).collect()
}

pub fn configure(plan: &Plan, files: &mut Files, notes: &mut Notes) -> Result<(), Error> {
    let [snapshotter, containerd, _, agent] = Service::ALL.map(Service::unit);
    let program = own_program(files);
    let mut order = format!("[Unit]\nWants={snapshotter}\nAfter={snapshotter}\n");
    let mut settings: String = environment(plan).iter().map(|variable| format!("Environment={variable}\n")).collect();
    if files.exists(OWN_SNAPSHOTTER) {
        let _ = writeln!(settings, "ExecStart=\nExecStart={OWN_SNAPSHOTTER} --address fd://");
    }
    if let Some(own) = &plan.agent {
        let _ = writeln!(order, "Wants={agent}");
        settings += &snapshotter_hooks(plan, &program);
        files.put(&format!("{UNITS}/{agent}"), &agent_unit(plan, own, &program))?;
        match &own.download {
            Some((url, sums)) => files.put(FETCH_SCRIPT, &fetch_script(url, sums, &program))?,
            None if !files.exists(&program) => notes.push(format!(
                "The agent runs only on nodes that have {program}: \
                 install it there, or give --agent-url and --agent-sha256."
            )),
            None => {}
        }
        // EKS rewrites the configs of containerd and the kubelet at each boot, so apply the plan before each start.
        if own.settings.undo_after.is_some() {
            let _ = writeln!(order, "[Service]\nExecStartPre=-{program} node-config --no-restart {}", plan.arguments());
        }
    }
    if !settings.is_empty() {
        files.put(&format!("{UNITS}/{snapshotter}.d/soci-proxy.conf"), &format!("[Service]\n{settings}"))?;
    }
    let has_unit = |folder: &&str| files.get(&format!("{folder}/{snapshotter}")).is_ok_and(|text| text.is_some());
    if let Some(path) = files.program(super::versions::SNAPSHOTTER).filter(|_| !UNIT_FOLDERS.iter().any(has_unit)) {
        let unit = format!(
            "[Unit]\nDescription=The SOCI snapshotter\nAfter=network.target\n\n\
             [Service]\nType=notify\nExecStart={path} --address fd://\nRestart=always\n"
        );
        files.put(&format!("{UNITS}/{snapshotter}"), &unit)?;
    }
    files.put(&format!("{UNITS}/{containerd}.d/soci-proxy.conf"), &order)
}

/// The path by which units run soci-proxy: the installed program, or else the running one. If neither is known, or the
/// path would need quoting, it is `USUAL_PROGRAM`.
fn own_program(files: &Files) -> String {
    let running = std::env::current_exe().ok().and_then(|path| path.into_os_string().into_string().ok());
    let is_plain = |path: &String| path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte));
    let found = files.program("soci-proxy").or(running.filter(|_| files.is_this_host()));
    found.filter(is_plain).unwrap_or(USUAL_PROGRAM.into())
}

fn environment(plan: &Plan) -> Vec<String> {
    let mut variables = Vec::new();
    if plan.way == Way::Forward {
        // Without the GODEBUG setting, Go would negotiate HTTP/2 with a TLS proxy, and then refuse to send it http://
        // requests.
        variables.extend([
            format!("HTTP_PROXY={}", plan.proxy),
            format!("NO_PROXY={NOT_PROXIED}"),
            "GODEBUG=http2client=0".into(),
        ]);
    }
    variables.extend(plan.ca.as_ref().map(|_| format!("SSL_CERT_DIR={SYSTEM_CERTIFICATES}:{CA_FOLDER}")));
    variables
}

/// The lines that the agent needs in the snapshotter's unit. If a hook fails, the snapshotter starts as it would
/// without the agent. The shell generates the key, because on a first boot the agent may not be downloaded yet.
fn snapshotter_hooks(plan: &Plan, program: &str) -> String {
    let mut hooks = format!("Restart=always\nRestartSec=1\nExecStartPre=-{program} agent --before-snapshotter\n");
    if plan.way == Way::Forward {
        let keyed = plan.proxy.replacen("://", "://$$(cat /proc/sys/kernel/random/uuid)@", 1);
        let _ = writeln!(
            hooks,
            "RuntimeDirectory=soci-proxy-snapshotter\nRuntimeDirectoryMode=0700\n\
             ExecStartPre=-/bin/sh -c 'echo \"HTTP_PROXY={keyed}\" >{KEY_FILE}'\nEnvironmentFile=-{KEY_FILE}"
        );
    }
    hooks
}

fn agent_unit(plan: &Plan, own: &AgentPlan, program: &str) -> String {
    let (condition, fetch) = match own.download {
        Some(_) => (String::new(), format!("TimeoutStartSec=600\nExecStartPre=/bin/sh {FETCH_SCRIPT}\n")),
        None => (format!("ConditionFileIsExecutable={program}\n"), String::new()),
    };
    format!(
        "[Unit]\nDescription=soci-proxy's agent, which looks after this node's lazy images\n{condition}\
         StartLimitIntervalSec=0\n\n\
         [Service]\n{fetch}ExecStart={program} agent --registry {} {}\nRestart=always\nRestartSec=5\n\
         Environment=HOME=/root\n# Huge pages would treble its memory.\nEnvironment=MIMALLOC_ALLOW_THP=0\n",
        plan.registries[0],
        own.settings.arguments(),
    )
}

fn fetch_script(url: &str, sums: &[String], program: &str) -> String {
    let fetch = match url.starts_with("s3://") {
        true => format!("aws s3 cp --only-show-errors \"{url}\" {program}.part"),
        false => format!("curl --fail --silent --show-error --location --output {program}.part \"{url}\""),
    };
    format!(
        "# Downloads the agent once. systemd tries again until that has worked, and the node does not wait for it.\n\
         set -eu\n[ ! -x {program} ] || exit 0\n{}\n\
         case $(sha256sum <{program}.part | cut -c1-64) in\n{}) ;;\n\
         *) echo 'The agent that was downloaded has another SHA-256 than --agent-sha256 gave.' >&2 && exit 1 ;;\nesac\n\
         chmod 755 {program}.part\nmv {program}.part {program}\n",
        fetch.replace("{arch}", "$(uname -m)"),
        sums.join(" | "),
    )
}

/// Has systemd run `node-config` with these arguments until it succeeds: now, every ten seconds, and at the next boot
/// before the kubelet. `None` cancels that. Returns whether anything changed. The journal does not record these files.
pub fn finish_later(files: &Files, arguments: Option<&str>) -> Result<bool, Error> {
    let [_, containerd, kubelet, _] = Service::ALL.map(Service::unit);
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
