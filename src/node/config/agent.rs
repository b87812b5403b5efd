//! Writes the agent's config and its unit, and the script that downloads its program.

use super::{
    plan::{AgentPlan, NodeWay, Plan},
    units::{is_plain, own_program},
};
use crate::{
    node::{
        Error, Notes,
        agent::{AgentSettings, USUAL_MIRROR},
        host::{
            AGENT, Host,
            files::Files,
            layout::{AGENT_CONFIG, AGENT_RUN, CA_FILE, UNITS},
            services::Service,
        },
    },
    soci::PROGRAM_PATH,
};

pub const FETCH_SCRIPT: &str = "/etc/soci-proxy/fetch-agent.sh";

/// The unit, and the drop-in by which containerd starts it.
pub fn unit_paths(host: &Host) -> [String; 2] {
    [Service::Agent.unit().into(), format!("{}.d/soci-proxy-agent.conf", host.installation.unit)]
        .map(|name: String| format!("{UNITS}/{name}"))
}

pub fn configure(plan: &Plan, own: &AgentPlan, files: &mut Files, notes: &mut Notes) -> Result<(), Error> {
    let (host, program) = (Host::of(files.clone())?, own_program(files));
    let settings = AgentSettings {
        proxy: plan.proxy.clone(),
        by_dns: plan.way == NodeWay::Dns,
        ca_cert: plan.ca.as_ref().map(|_| CA_FILE.into()),
        tls_name: own.tls_name.clone(),
        registries: plan.registries.clone(),
        containerd: host.containerd_socket().into(),
        data: host.data_of(AGENT).0,
        run: AGENT_RUN.into(),
        mirror: USUAL_MIRROR.parse().expect("it is an address"),
        metrics: own.agent_listen.0,
        finish_after: own.finish_after,
        undo_after: own.undo_after,
        leaving: false,
    };
    let text = toml::to_string(&settings).map_err(|cause| files.wrong(AGENT_CONFIG, None, cause))?;
    files.put(
        AGENT_CONFIG,
        &format!("# `soci-proxy node-config` writes this file, and drops any change that is made here.\n{text}"),
    )?;

    let mut fetch = String::new();
    if own.agent_url.is_some() {
        files.put(FETCH_SCRIPT, &fetch_script(plan, own, &program))?;
        fetch = format!("TimeoutStartSec=600\nExecStartPre=/bin/sh {FETCH_SCRIPT}\n");
    } else if !files.exists(&program) {
        notes.push(format!("With these files containerd starts nothing until {program} is installed."));
    }
    let data = Some(settings.data.display().to_string()).filter(|path| is_plain(path));
    let (disk, name) =
        (data.map(|path| format!("RequiresMountsFor={path}\n")).unwrap_or_default(), Service::Agent.unit());
    let unit = format!(
        "[Unit]\nDescription=soci-proxy's agent, which is containerd's snapshotter\n{disk}ConditionPathExists={AGENT_CONFIG}\n\
         StartLimitIntervalSec=0\n\n\
         [Service]\nType=notify\n{fetch}ExecStart={program} agent\nRestart=always\nRestartSec=100ms\n\
         # The agent's helper ends by itself, but may first need an answer from the next agent.\nKillMode=process\n\
         # systemd holds the agent's sockets and mounts, so that calls and reads wait while it restarts.\n\
         FileDescriptorStoreMax=16384\nFileDescriptorStorePreserve=yes\nLimitNOFILE=65536\nOOMScoreAdjust=-999\n\
         Environment=HOME=/root\n# Huge pages would treble its memory.\nEnvironment=MIMALLOC_ALLOW_THP=0\n"
    );
    let [unit_path, drop_in] = unit_paths(&host);
    files.put(&unit_path, &unit)?;
    files.put(&drop_in, &format!("[Unit]\nWants={name}\nAfter={name}\n"))
}

/// Without `--agent-url` the program comes from the proxy, which a node trusts with its images' tags anyway.
pub fn fetch_script(plan: &Plan, own: &AgentPlan, program: &str) -> String {
    let proxy =
        if plan.way == NodeWay::Dns { format!("https://{}", plan.registries[0].host()) } else { plan.proxy.clone() };
    let trust =
        if plan.ca.is_some() && own.agent_url.is_none() { format!("--cacert {CA_FILE} ") } else { String::new() };
    let url =
        own.agent_url.clone().unwrap_or(format!("{proxy}{PROGRAM_PATH}{{arch}}")).replace("{arch}", "$(uname -m)");
    let fetch = match url.starts_with("s3://") {
        true => format!("aws s3 cp --only-show-errors \"{url}\" {program}.part"),
        false => format!(
            "curl --fail --silent --show-error --globoff --location --connect-timeout 5 --max-time 60 --retry 2 \\\n  \
             {trust}--output {program}.part \"{url}\""
        ),
    };
    let check = (!own.agent_sha256.is_empty()).then(|| {
        format!(
            "case $(sha256sum <{program}.part | cut -c1-64) in\n{}) ;;\n\
             *) echo 'The agent that was downloaded has another SHA-256 than --agent-sha256 gave.' >&2 && exit 1 ;;\nesac\n",
            own.agent_sha256.join(" | ")
        )
    });
    format!(
        "# Downloads the agent, unless it is there.\nset -eu\n[ ! -x {program} ] || exit 0\nmkdir -p \"$(dirname {program})\"\n\
         {fetch}\n{}chmod 755 {program}.part\nsync {program}.part\nmv {program}.part {program}\n",
        check.unwrap_or_default()
    )
}
