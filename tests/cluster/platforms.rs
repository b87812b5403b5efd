//! `node-config` on hosts as their makers leave them, each with the real containerd under systemd.
//!
//! A file in `platforms` says where it comes from, and then gives the host's files, each after a line with its path.

use std::{collections::BTreeMap, fs, path::PathBuf};

use rig::{Authority, Image, Launch, Layer, Machine, Network, Proxy, Registry, eventually};
use serde_json::{Value, json};

use crate::site::{BINARY, property, tiny};

const USUAL_SOCKET: &str = "/run/containerd/containerd.sock";
const APPLY: &str = "soci-proxy node-config --apply --proxy http://proxy.test:5000 --plain-http --registry lazy.test,docker.io,mirror.test";

/// The proxy knows only `lazy.test`. Any other image must come as it did before, from the registry at `mirror.test`.
struct Lab {
    network: Network,
    authority: Authority,
    _servers: (Proxy, Registry),
    program: (tempfile::TempDir, PathBuf),
}

struct Platform {
    files: String,
    unit: &'static str,
    /// The arguments with which containerd prints the config that it runs with.
    config: &'static str,
    socket: &'static str,
    /// The registry from which the host can pull only with its own settings.
    kept: &'static str,
    has_cri: bool,
    has_cgroup_v2: bool,
}

fn platform(files: &str) -> Platform {
    Platform {
        files: files.into(),
        unit: "containerd",
        config: "",
        socket: USUAL_SOCKET,
        kept: "docker.io",
        has_cri: true,
        has_cgroup_v2: false,
    }
}

fn rancher(name: &str, unit: &'static str, config: &'static str, imports: &str) -> Platform {
    let files = include_str!("platforms/rancher.txt").replace("NAME", name).replace("UNIT", unit);
    Platform {
        unit,
        config,
        socket: "/run/k3s/containerd/containerd.sock",
        ..platform(&files.replace("IMPORT\n", imports))
    }
}

impl Lab {
    fn start() -> Self {
        let (network, authority, folder) = (Network::enter(), Authority::default(), rig::scratch());
        let registry = Registry::named(&network, Network::HOST, "mirror.test", &authority, None);
        for (seed, tag) in (0..).zip(["before", "after", "restarted", "removed"]) {
            registry.push("team/kept", tag, &Image::new(&[Layer::seeded(seed, 100)]));
            registry.push("team/app", tag, &tiny(seed));
        }
        let config =
            format!("[[upstream]]\nname = 'lazy.test'\nurl = '{}'\nca_cert = '{}'", registry.url, authority.path());
        let proxy =
            Launch::new(BINARY, &["--listen", "10.77.0.1:5000", "--min-layer-size", "2MiB"]).config(&config).start();
        let program = folder.path().join("soci-proxy");
        rig::output(std::process::Command::new("strip").arg("-o").arg(&program).arg(BINARY));
        Self { network, authority, _servers: (proxy, registry), program: (folder, program) }
    }

    fn boot(&self, Platform { files, unit, has_cgroup_v2, .. }: &Platform) -> Machine {
        let mut host = Machine::alone(&self.network, &self.authority);
        for file in files.split("==> ").skip(1) {
            let (path, text) = file.split_once('\n').unwrap();
            host.write(path, &text.replace("THE_CA", &self.authority.pem()));
        }
        if *unit != "containerd" {
            host.link(
                &format!("/etc/systemd/system/multi-user.target.wants/{unit}.service"),
                format!("../{unit}.service"),
            );
        }
        host.write("/etc/hosts", &format!("127.0.0.1 localhost\n{} proxy.test mirror.test\n", Network::HOST));
        host.write("/usr/bin/.made", "");
        fs::copy(&self.program.1, host.path("/usr/bin/soci-proxy")).unwrap();
        if *has_cgroup_v2 {
            host.use_only_cgroup_v2();
        }
        host.switch_on();
        host.run(&format!("systemctl start {unit}"));
        assert!(!has_cgroup_v2 || host.run("stat --file-system --format %T /sys/fs/cgroup") == "cgroup2fs");
        host
    }

    /// The host starts images lazily and keeps all else, through a restart too, and is as before once the setup is removed.
    fn check(&self, platform: &Platform) {
        let (host, Platform { unit, socket, kept, .. }) = (self.boot(platform), platform);
        let pull = |image: &str| match platform.has_cri {
            true => host.run(&format!("cri-pull {socket} {image} ''")),
            false => host.run(&format!("ctr images pull --hosts-dir /etc/containerd/certs.d {image}")),
        };
        let dump = || {
            flatten(
                "",
                &host
                    .run(&format!("containerd {} config dump", platform.config))
                    .parse::<toml::Table>()
                    .unwrap()
                    .into(),
            )
        };
        let files = || {
            host.run("find /etc/containerd /etc/docker /etc/soci* /etc/systemd /opt /var/lib/rancher/*/agent/etc -type f 2>/dev/null | sort | xargs sha256sum")
        };
        let (config, originals) = (dump(), files());
        pull(&format!("{kept}/team/kept:before"));

        host.run(APPLY);
        let changed = dump();
        let is_ours = |key: &str| {
            let parts =
                [".snapshotter", "disable_snapshot_annotations", "config_path", "unpack_config", "mirrors.", "imports"];
            parts.iter().any(|part| key.contains(part))
        };
        let lost =
            Vec::from_iter(config.iter().filter(|&(key, value)| !is_ours(key) && changed.get(key) != Some(value)));
        assert!(lost.is_empty(), "{lost:?} in {}", platform.files);
        for tag in ["after", "restarted"] {
            match platform.has_cri {
                true => drop(pull(&format!("lazy.test/team/app:{tag}"))),
                false => assert!(
                    host.run(&format!("soci-proxy run lazy.test/team/app:{tag} /absent 2>&1; true"))
                        .contains("starts lazily")
                ),
            }
            let mounted = host.run(&format!(
                "journalctl --unit soci-proxy-agent --grep 'mounted a layer lazily.*{tag}' --quiet | wc -l"
            ));
            assert_eq!(mounted, "1", "{tag} {}", platform.files);
            pull(&format!("{kept}/team/kept:{tag}"));
            assert!(host.run("soci-proxy doctor lazy.test/team/app:before").contains("would start lazily"));
            assert!(host.run(&format!("{APPLY} 2>&1")).contains("Nothing needed changing"));
            host.run(&format!("systemctl restart {unit}"));
        }
        let root =
            host.run(&format!("ctr -a {socket} plugins ls -d id==overlayfs | awk '$1 == \"root\" {{print $2}}'"));
        assert_ne!(host.run(&format!("ls {}/*/snapshots", root.replace("overlayfs", "soci-proxy"))), "");

        host.run("soci-proxy node-config --remove --fail-if-pending");
        assert_eq!((files(), dump()), (originals, config));
        pull(&format!("{kept}/team/kept:removed"));
    }
}

/// Each value of a config, by its whole key.
fn flatten(key: &str, value: &toml::Value) -> BTreeMap<String, toml::Value> {
    match value.as_table() {
        Some(table) => table.iter().flat_map(|(own, value)| flatten(&format!("{key}.{own}"), value)).collect(),
        None => [(key.into(), value.clone())].into(),
    }
}

#[test]
fn the_clouds_nodes_keep_what_they_did() {
    let lab = Lab::start();
    lab.check(&Platform { has_cgroup_v2: true, ..platform(include_str!("platforms/gke.txt")) });
    lab.check(&Platform { has_cgroup_v2: true, ..platform(include_str!("platforms/aks.txt")) });
    lab.check(&platform(include_str!("platforms/nvidia.txt")));
    lab.check(&Platform { kept: "mirror.test", ..platform(include_str!("platforms/kops.txt")) });
}

#[test]
fn the_installers_nodes_keep_what_they_did() {
    let lab = Lab::start();
    lab.check(&Platform { kept: "localhost:5001", ..platform(include_str!("platforms/kind.txt")) });
    lab.check(&platform(include_str!("platforms/kubespray.txt")));
    lab.check(&Platform { has_cri: false, ..platform(include_str!("platforms/docker.txt")) });
}

#[test]
fn a_containerd_with_other_flags_or_under_k3s_or_rke2_gets_the_files_that_it_reads() {
    let (lab, flags) = (Lab::start(), platform(include_str!("platforms/flags.txt")));
    lab.check(&Platform {
        unit: "runtime",
        config: "-c /opt/runtime/main.conf",
        socket: "/run/runtime/runtime.sock",
        ..flags
    });
    let imports = "imports = ['/var/lib/rancher/rke2/agent/etc/containerd/config-v3.toml.d/*.toml']\n";
    lab.check(&rancher("rke2", "rke2-agent", "-c /var/lib/rancher/rke2/agent/etc/containerd/config.toml", imports));
    let k3s = rancher("k3s", "k3s", "-c /var/lib/rancher/k3s/agent/etc/containerd/config.toml", "");
    lab.check(&k3s);

    // An upgrade of k3s brings a base template with imports of its own.
    let mut host = lab.boot(&k3s);
    host.run(APPLY);
    host.run(&format!("sed -i \"s|^version = 3|&\\n{}|\" /usr/share/base.toml", imports.replace("rke2", "k3s").trim()));
    host.cut_power();
    host.switch_on();
    host.run(&format!("systemctl start k3s && cri-pull {} lazy.test/team/app:after ''", k3s.socket));
    assert_eq!(host.fuse_mounts(), 1);
}

#[test]
fn a_containerd_that_cannot_be_given_our_settings_is_left_as_it_was() {
    let lab = Lab::start();
    let host = lab.boot(&platform(""));
    let state =
        || host.run("find /etc/containerd /etc/soci* /etc/systemd -type f 2>/dev/null | sort | xargs sha256sum");
    host.run("cp /etc/containerd/config.toml /etc/original.toml && mkdir /etc/systemd/system/containerd.service.d");
    for (drop_in, cause) in [
        (
            "ExecStart=\nExecStart=/bin/sh -c 'containerd; true'\nNotifyAccess=all\nKillMode=control-group",
            "starts containerd",
        ),
        ("ExecStartPre=/bin/cp /etc/original.toml /etc/containerd/config.toml", "without our settings"),
        ("ExecStartPre=/bin/mount --bind -o ro /etc/containerd /etc/containerd", "Read-only file system"),
    ] {
        host.run("systemctl stop containerd");
        host.write("/etc/systemd/system/containerd.service.d/theirs.conf", &format!("[Service]\n{drop_in}\n"));
        host.run("systemctl daemon-reload && systemctl reset-failed && systemctl start containerd");
        let (before, said) = (state(), host.run(&format!("! {APPLY} 2>&1")));
        assert!(said.contains(cause), "{said}");
        assert_eq!(state(), before);
        host.run(&format!("systemctl start containerd && cri-pull {USUAL_SOCKET} mirror.test/team/kept:before ''"));
    }
}

/// The container is real, and so is systemd, but the hook does nothing.
#[test]
fn systemd_is_reloaded_only_for_a_changed_unit_and_never_under_nvidias_legacy_hook() {
    let lab = Lab::start();
    let host = lab.boot(&platform(""));
    let reloads =
        || host.run("journalctl --sync; journalctl --quiet _PID=1 | grep -c Reloading; true").parse::<usize>().unwrap();
    host.run(&format!("{APPLY} --reapply"));
    host.run(&format!("{APPLY} --reapply --finish-after 1h"));
    assert_eq!(reloads(), 1);
    host.run("soci-proxy node-config --remove");
    let before = reloads();

    host.link("/usr/bin/nvidia-container-runtime-hook", "true");
    host.run(&format!("mkdir /var/lib/job && cp {} /var/lib/job/", rig::installed("bin/pause").display()));
    let mut spec: Value = host.run("ctr oci spec").parse().unwrap();
    spec["hooks"] = json!({ "prestart": [{ "path": "/usr/bin/nvidia-container-runtime-hook" }] });
    (spec["process"]["args"], spec["process"]["env"]) = (json!(["/pause"]), json!(["NVIDIA_VISIBLE_DEVICES=all"]));
    (spec["root"]["path"], spec["linux"]["cgroupsPath"]) = ("/var/lib/job".into(), "/system.slice:ctr:gpu".into());
    host.write("/var/lib/spec.json", &spec.to_string());
    host.run("ctr run --detach --null-io --config /var/lib/spec.json job");

    assert!(host.run(&format!("{APPLY} --reapply 2>&1")).contains("\"job\" would lose its GPUs"));
    host.run(&format!("cri-pull {USUAL_SOCKET} lazy.test/team/app:after ''"));
    assert_eq!((host.fuse_mounts(), reloads()), (1, before));
    // Someone else reloads, so systemd knows our drop-ins when they are removed.
    host.run("systemctl daemon-reload && soci-proxy reload-units && soci-proxy node-config --remove --fail-if-pending");
    host.run("systemctl restart containerd");
    assert_eq!((reloads(), property(&host, "soci-proxy-agent", "MainPID")), (before + 1, 0));
    assert_eq!(host.run("grep -c soci /etc/containerd/config.toml; ctr tasks list | grep -c RUNNING"), "0\n1");

    host.run("ctr tasks delete --force job && soci-proxy node-config --remove");
    eventually("the reload is made up for", || (reloads() == before + 2).then_some(()));
}
