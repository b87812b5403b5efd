//! Renders a plan as an EC2 instance's user data.

use std::fmt::Write;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::{
    agent::{FETCH_SCRIPT, fetch_script},
    ecr::ecr_helpers,
    full_pulls::{CHUNK_SIZE, DOWNLOADS, UNPACKS},
    plan::{NodeWay, Plan, PullMode},
};
use crate::node::host::{
    SOCI,
    files::{Files, OWN_PROGRAM},
    layout::{CONTAINERD_CONFIG, DOCKER_CONFIG, SNAPSHOTTER_SOCKET},
};

/// A drop-in that imports the pause image for the SOCI snapshotter, since the AMI has discarded that image's layers.
/// nodeadm does the import only when it has chosen the snapshotter itself.
const IMPORT_PAUSE: &str = "[Service]\n\
    ExecStartPost=-/usr/bin/ctr --namespace k8s.io images import --local --snapshotter soci /etc/eks/pause.tar\n";
const INSTALL_HELPER: &str = "/etc/soci-proxy/install-ecr-helper.sh";

fn indented(text: &str, by: usize) -> String {
    text.lines().map(|line| if line.is_empty() { "\n".into() } else { format!("{:by$}{line}\n", "") }).collect()
}

/// Returns shell commands that write a file. `END` is a safe delimiter, since no generated file has such a line.
fn write_file(path: &str, text: &str) -> String {
    let folder = path.rsplit_once('/').map_or("/", |(folder, _)| folder);
    let (prepare, redirect) =
        if path == "/etc/hosts" { (String::new(), ">>") } else { (format!("mkdir -p '{folder}'\n"), ">") };
    format!("\n{prepare}cat {redirect}'{path}' <<'END'\n{text}END\n")
}

/// nodeadm writes the configs of containerd and the kubelet at each boot. The script runs after it has done so for the first
/// time, and before either daemon starts.
///
/// For the agent, `files` are those of a mirror alone, which a node falls back on if it cannot get the program. Otherwise
/// the daemons' settings go into nodeadm's NodeConfig, and the script writes the other files.
pub fn al2023(plan: &Plan, files: &Files) -> String {
    let (mut node_config, mut script, mut fallback) = (String::new(), String::new(), String::new());
    for (path, change) in files.changes() {
        if path == CONTAINERD_CONFIG {
            let settings = change.written.split_once("\n\n").map_or(&*change.written, |(_version, rest)| rest);
            node_config = format!("  containerd:\n    config: |\n{}", indented(settings, 6));
        } else {
            let is_fallback = plan.agent.is_some() && path.ends_with("/hosts.toml");
            *if is_fallback { &mut fallback } else { &mut script } += &write_file(path, &change.written);
        }
    }
    if let Some(agent) = &plan.agent {
        let arguments = Plan { reapplies: true, ..plan.clone() }.arguments().replace('[', "\\[");
        script += &write_file(FETCH_SCRIPT, &fetch_script(plan, agent, OWN_PROGRAM));
        let _ = write!(
            script,
            "\nif ! {{ sh {FETCH_SCRIPT} && {OWN_PROGRAM} node-config --no-restart {arguments}; }}; then\n\
             echo 'The agent could not be set up, so this node pulls its images in full.' >&2\n{fallback}fi\n"
        );
        node_config.clear();
    } else if plan.snapshotter() == Some(SOCI) {
        let _ =
            write!(node_config, "  kubelet:\n    config:\n      imageServiceEndpoint: unix://{SNAPSHOTTER_SOCKET}\n");
        script += &write_file("/etc/systemd/system/containerd.service.d/soci-pause.conf", IMPORT_PAUSE);
    }
    if plan.snapshotter().is_some() {
        script += "\nsystemctl daemon-reload\n";
        if !ecr_helpers(plan).is_empty() {
            // Installing takes a minute or more, and the node must not wait for it: the first password lasts 12 hours.
            let config = json!({ "credHelpers": ecr_helpers(plan) });
            let install = format!(
                "set -eu\n[ ! -e {DOCKER_CONFIG} ] || exit 0\ndnf install -y amazon-ecr-credential-helper\n\
                 mkdir -p /root/.docker\necho '{config}' >{DOCKER_CONFIG}\n"
            );
            script += &write_file(INSTALL_HELPER, &install);
            let _ = writeln!(
                script,
                "\nsystemd-run --no-block --nice=10 --unit=soci-proxy-ecr-helper /bin/sh {INSTALL_HELPER}"
            );
        }
    }
    if !node_config.is_empty() {
        node_config = format!(
            "--soci-proxy\nContent-Type: application/node.eks.aws\n\n\
             apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n{node_config}\n"
        );
    }
    format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"soci-proxy\"\n\n{node_config}\
         --soci-proxy\nContent-Type: text/x-shellscript; charset=\"us-ascii\"\n\n\
         #!/bin/bash\nset -euo pipefail\n{script}\n\
         --soci-proxy--\n"
    )
}

pub fn karpenter(plan: &Plan, files: &Files) -> String {
    let (cluster, user_data) = (&plan.cluster, indented(&al2023(plan, files), 4));
    format!(
        r#"apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata:
  name: soci-proxy
spec:
  role: "KarpenterNodeRole-{cluster}"
  amiSelectorTerms:
    - alias: al2023@latest
  # Room for every image, unpacked: even a lazy one becomes local in the background.
  blockDeviceMappings:
    - deviceName: /dev/xvda
      ebs:
        volumeSize: 200Gi
        volumeType: gp3
        # In MiB/s. The default of 125 is slower than a prefetch or a pull writes.
        throughput: 600
        encrypted: true
  subnetSelectorTerms:
    - tags:
        karpenter.sh/discovery: "{cluster}"
  securityGroupSelectorTerms:
    - tags:
        karpenter.sh/discovery: "{cluster}"
  userData: |
{user_data}"#
    )
}

/// Values are quoted with `json!`. They have been validated, so their JSON form is also valid TOML.
pub fn bottlerocket(plan: &Plan) -> String {
    let mut sections = Vec::new();
    match (plan.way, plan.address) {
        (NodeWay::Forward, _) => sections.extend(plan.registries.iter().map(|registry| {
            format!(
                "[[settings.container-registry.mirrors]]\nregistry = {}\nendpoint = {}\n",
                json!(registry.as_str()),
                json!([plan.proxy])
            )
        })),
        (NodeWay::Dns, Some(address)) => {
            sections.push(format!("[settings.network]\nhosts = {}\n", json!([[address, plan.host_names()]])))
        }
        (NodeWay::Dns, None) => {}
    }
    sections.push(match plan.pull {
        PullMode::Containerd => {
            let numbers = [
                ("max-concurrent-downloads", DOWNLOADS, true),
                ("concurrent-download-chunk-size", CHUNK_SIZE, plan.parallel_fetch),
                ("max-concurrent-unpacks", UNPACKS, plan.parallel_unpack),
            ];
            let lines = numbers.iter().filter(|own| own.2).map(|(key, value, _)| format!("{key} = {value}\n"));
            format!("[settings.container-runtime]\n{}", String::from_iter(lines))
        }
        _ => format!(
            "[settings.container-runtime]\nsnapshotter = \"soci\"\n\n\
             [settings.container-runtime-plugins.soci-snapshotter]\npull-mode = \"parallel-pull-unpack\"\n\n\
             [settings.container-runtime-plugins.soci-snapshotter.parallel-pull-unpack]\n\
             max-concurrent-downloads-per-image = {DOWNLOADS}\nconcurrent-download-chunk-size = \"16mb\"\n\
             max-concurrent-unpacks-per-image = {UNPACKS}\n"
        ),
    });
    sections.extend(
        plan.ca.iter().map(|pem| {
            format!("[settings.pki.soci-proxy]\ndata = \"{}\"\ntrusted = true\n", BASE64_STANDARD.encode(pem))
        }),
    );
    sections.join("\n")
}
