//! The README's commands as they are written, for a cluster and for one host, with a public and a private image.
//!
//! Within the test's network, the names of Docker Hub and of GitHub's registry lead to two registries of its own.

use std::process::Command;

use rig::{Authority, Image, Layer, Machine, Network, Registry, output, serve_names, within};
use serde_json::json;

use crate::site::{BINARY, LOGIN, REGISTRY, Site, property, tiny};

const NAMES: [(&str, &str); 2] = [("registry-1.docker.io", Network::HOST), ("ghcr.io", Network::SECOND_HOST)];
/// What a reader puts in the place of the README's capitals.
const FILLED_IN: [(&str, &str); 5] = [
    ("REGISTRY/", "origin.test:5002/team/"),
    ("TEAM/APP", "team/app"),
    ("USER", "pod"),
    ("TOKEN", "pod-password"),
    // A test's machine has only root.
    ("sudo ", ""),
];

/// The commands in the README's block that has `word` in it, without their comments.
fn commands(word: &str) -> Vec<String> {
    let mut blocks =
        include_str!("../../README.md").split("```sh\n").skip(1).map(|own| own.split("```").next().unwrap());
    let block = FILLED_IN
        .iter()
        .fold(blocks.find(|own| own.contains(word)).unwrap().to_owned(), |text, (from, to)| text.replace(from, to));
    block.replace("\\\n", "").lines().map(|line| line.split("  #").next().unwrap().trim().into()).collect()
}

/// Returns the public registry and the private one. Each image has a layer of its own that is large enough to be lazy.
fn registries(network: &Network, authority: &Authority) -> [Registry; 2] {
    serve_names(network, &NAMES);
    let [public, private] = [None, Some(LOGIN)].map(|login| {
        let (name, address) = NAMES[usize::from(login.is_some())];
        Registry::named(network, address, name, authority, login)
    });
    let image = |seed| {
        Image::running(
            &[Layer::installed("base"), Layer::seeded(seed, 11 << 20)],
            json!({ "Cmd": ["sleep", "3600"], "Env": ["PATH=/usr/bin"] }),
        )
    };
    public.push("library/python", "3.12", &image(1));
    public.push("library/debian", "12.0-slim", &image(2));
    private.push("team/app", "latest", &image(3));
    [public, private]
}

fn use_names(machine: &Machine) {
    machine.write("/etc/resolv.conf", &format!("nameserver {}\n", Network::HOST));
}

#[test]
fn two_commands_lead_to_a_lazy_container_on_one_host_and_the_banner_gives_them() {
    let (network, authority) = (Network::enter(), Authority::default());
    let (_registries, mut host) = (registries(&network, &authority), Machine::alone(&network, &authority));
    use_names(&host);
    host.install_proxy(BINARY.as_ref());
    host.switch_on();
    let [serve, apply, public, private] = &commands("node-config")[..] else { panic!("{:?}", commands("node-config")) };
    host.run(&format!(
        "systemctl start containerd && systemd-run --unit serve --setenv HOME=/root {}",
        serve.trim_end_matches('&')
    ));
    let banner = within(1, "it listens", || {
        Some(host.run("journalctl --output cat --unit serve")).filter(|log| log.contains("sudo"))
    });
    assert!(banner.contains(&format!("  sudo {apply}\n  sudo {public}")), "{banner}");

    host.run(apply);
    let said = host.run(&format!("{public} 2>&1"));
    assert!(
        said.contains("python:3.12 starts lazily") && said.lines().last().unwrap().starts_with("Python 3."),
        "{said}"
    );
    let said = host.run(&format!("{} 2>&1", private.replace("COMMAND", "echo ran")));
    assert!(said.contains("app:latest starts lazily") && said.ends_with("ran"), "{said}");
    assert!(host.run("! soci-proxy run docker.io/none 2>&1").contains("could not pull docker.io/library/none"));
}

#[test]
fn one_install_with_no_other_value_gives_lazy_pods_that_say_so() {
    let (site, nodes) = Site::start(false, |_, nodes| nodes.iter().for_each(use_names));
    let _registries = registries(&site.network, &site.public_authority);
    let shell = |line: &str| -> Command {
        let mut shell = site.cluster.shell();
        shell.args(["-c", line]).current_dir(env!("CARGO_MANIFEST_DIR"));
        shell
    };
    // The site has pushed the proxy's image, since there is no Docker engine here.
    let [build, install, test, rest @ ..] = &commands("helm install")[..] else { panic!("the block has changed") };
    assert!(
        build.starts_with("docker buildx build")
            && build.contains(&format!("{REGISTRY}/team/soci-proxy:{}", env!("CARGO_PKG_VERSION")))
    );

    no_node_changes_while_the_proxy_is_pending(&site, &nodes, &mut shell(install));
    for _ in ["once", "and again"] {
        let said = output(&mut shell(test));
        assert!(said.contains("Started docker.io/library/debian:12.0-slim lazily"), "{said}");
    }
    for line in rest.iter().chain(&commands("docker-registry")) {
        if line.starts_with("kubectl describe pod") {
            within(2, line, || output(&mut shell(line)).contains("StartedLazily").then_some(()));
        } else {
            output(&mut shell(line));
        }
    }
    a_private_image_is_lazy_and_stays_private(&site, &nodes);
    a_pull_in_full_says_why(&site, &nodes[0]);
    let finished = site.await_event("lazy", "PullFinished");
    assert!(finished.contains("local and verified") && finished.contains("its containers needed"), "{finished}");
    site.cluster.kubectl("wait nodes --all --for condition=SociProxyNeeded=false --timeout 120s");

    let said = site.cluster.kubectl("exec daemonset/soci-proxy-node -- soci-proxy doctor python:3.12");
    assert_eq!(said, "docker.io/library/python:3.12 would start lazily through the proxy.");
    let resources = &site.cluster.get("pod/soci-proxy-0")["spec"]["containers"][0]["resources"];
    assert_eq!(resources["requests"]["ephemeral-storage"], "1Gi", "half of a node's disk");
    an_upgrade_keeps_the_certificates_and_nodes_follow_a_new_ca(&site, &nodes[0], |flags| {
        output(&mut shell(&format!("{} {flags}", install.replace("install", "upgrade"))));
    });
}

fn no_node_changes_while_the_proxy_is_pending(site: &Site, nodes: &[Machine; 2], install: &mut Command) {
    let containerd = || nodes.each_ref().map(|node| property(node, "containerd", "MainPID"));
    let before = containerd();
    site.cluster.kubectl("taint nodes --all busy:NoSchedule");
    std::thread::scope(|scope| {
        scope.spawn(|| output(install));
        nodes.iter().for_each(|node| site.await_label(node, "setup", "waiting-for-proxy"));
        assert!(
            containerd() == before
                && nodes.iter().all(|node| node.run("ls -d /opt/soci* /etc/soci* 2>/dev/null; true").is_empty())
        );
        site.cluster.kubectl("taint nodes --all busy-");
    });
    assert_eq!(nodes.each_ref().map(|node| site.label(node, "setup")), ["ready"; 2]);
}

fn a_private_image_is_lazy_and_stays_private(site: &Site, nodes: &[Machine; 2]) {
    assert!(site.await_event("private", "StartedLazily").contains("ghcr.io/team/app:latest lazily"));
    assert!(nodes[0].run("cat /etc/soci-proxy/agent.toml").contains("proxy = \"https://"));
    let own = site.cluster.get("pod/private")["spec"]["nodeName"].clone();
    let other = nodes.iter().find(|node| node.name != own).unwrap();
    site.create("stranger", other, "", |spec| spec["containers"][0]["image"] = "ghcr.io/team/app".into());
    assert!(site.await_event("stranger", "Failed").contains("Failed to pull image"));
    site.delete("stranger");
}

fn a_pull_in_full_says_why(site: &Site, node: &Machine) {
    site.registry.push("team/elsewhere", "v1", &tiny(1));
    site.run("elsewhere", node, "team/elsewhere:v1");
    let said = site.await_event("elsewhere", "PulledInFull");
    assert!(
        said.contains(&format!("does not pull from {REGISTRY} through the proxy. Add it to the chart's upstreams")),
        "{said}"
    );
}

fn an_upgrade_keeps_the_certificates_and_nodes_follow_a_new_ca(site: &Site, node: &Machine, upgrade: impl Fn(&str)) {
    let secrets = || ["ca", "tls"].map(|name| site.cluster.get(&format!("secret/soci-proxy-{name}"))["data"].take());
    let (before, trusted) = (secrets(), || node.run("cat /etc/soci-proxy/certs/ca.crt"));
    let earlier = trusted();
    upgrade("");
    assert_eq!(secrets(), before);
    site.cluster.kubectl("delete secret soci-proxy-ca");
    upgrade("");
    within(2, "the node has the new CA", || (trusted() != earlier).then_some(()));
    site.await_label(node, "health", "ok");
}
