//! The agent as containerd's snapshotter, on real nodes. `storm` and the cluster's tests restart it under jobs.

use std::{fs, path::PathBuf};

use rig::{Daemon, Fault, Image, Job, Layer, Network, Node, Origin, Proxy, Snapshotter, eventually, installed, output};
use serde_json::json;

use crate::{
    BINARY,
    site::{IMAGE, POD, PROXY, Site},
};

const DATA: &str = "/var/lib/containerd/io.containerd.snapshotter.v1.soci-proxy";
const HELD: [&str; 2] = ["--finish-after", "1h"];
const SIZE: usize = 12 << 20;

struct Plain {
    node: Node,
    proxy: Proxy,
    origin: Origin,
    _network: Network,
}

/// A node whose agent finishes a pull only when it is told to, or must.
fn plain(layers: &[Layer], prepare: impl FnOnce(&Origin)) -> Plain {
    let (network, origin) = (Network::enter(), Origin::at(&format!("{}:5002", Network::HOST)));
    origin.push("team/app", "v1", &Image::new(layers));
    prepare(&origin);
    let (listen, upstream) = (format!("{}:5000", Network::HOST), format!("origin.test:5002={}", origin.url()));
    let proxy = Proxy::start(BINARY, &["--listen", &listen, "--upstream", &upstream, "--span-size", "1MiB"]);
    Plain { node: Node::configured(&network, BINARY, &HELD), proxy, origin, _network: network }
}

fn sum(seed: u64) -> String {
    format!("{}  /seeded/{seed}\n", &rig::digest(&rig::noise(seed, SIZE))[7..])
}

fn read(node: &Node, image: &str, seed: u64) -> String {
    node.run(image, &["sha256sum", &format!("/seeded/{seed}")])
}

/// The folder of the newest unfinished layer's own files.
fn lazy_folder(node: &Node) -> PathBuf {
    let folders =
        fs::read_dir(node.path(&format!("{DATA}/snapshotter/snapshots"))).unwrap().map(|entry| entry.unwrap().path());
    let number = |folder: &PathBuf| folder.file_name().unwrap().to_str().unwrap().parse::<u64>().unwrap();
    folders.filter(|folder| folder.join("fs").is_symlink()).max_by_key(number).unwrap().join("lazy")
}

fn failure(command: &mut std::process::Command) -> String {
    let ran = command.output().unwrap();
    assert!(!ran.status.success(), "{ran:?}");
    String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into()
}

#[test]
fn containerds_own_tests_of_a_snapshotter_pass() {
    let network = Network::enter();
    let node = Node::boot(&network, Snapshotter::Overlay);
    let mut suite = node.command(installed("bin/snapshotter-suite"));
    let printed = output(
        suite.args(["-test.root", "-test.v", "-test.parallel=2"]).env("SOCI_PROXY", BINARY).env("TMPDIR", "/var/lib"),
    );
    assert!(printed.matches("--- PASS: TestAgent/").count() > 20, "{printed}");
}

#[test]
fn a_private_image_starts_lazily_and_ends_as_an_ordinary_one() {
    // The small layer lies below lazy ones, and the zstd one needs no setting.
    let layers = [
        Layer::installed("base"),
        Layer::seeded(1, 100),
        Layer::seeded(2, SIZE).as_zstd(),
        Layer::seeded(3, SIZE),
        Layer::seeded(4, 100),
    ];
    let image = Image::new(&layers);
    let site = Site::new(&image, "");
    let node = site.node(&HELD);
    assert!(!node.cri_pull_command(IMAGE, "pod:wrong").output().unwrap().status.success());
    let asked = site.registry.requests_from_nodes();
    node.cri_pull(IMAGE, POD);
    assert!(node.fuse_mounts() == 3 && node.bytes_received() < image.size() / 10, "{}", node.agent_log());
    let early = node.keep_running(IMAGE);
    assert_eq!(early.exec(&["sha256sum", "/seeded/2"]), sum(2));
    let secrets = "grep -rlE 'pod-password|cG9kOnBvZC1wYXNzd29yZ' /var/lib /etc/soci-proxy --devices=skip; true";
    assert_eq!(output(node.command("sh").args(["-c", secrets])), "");
    let usage = || {
        output(&mut node.ctr("snapshots usage -b"))
            .lines()
            .filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok())
            .sum::<u64>()
    };
    let promised = usage();

    node.finish();
    let taken: u64 = output(node.command("sh").args(["-c", &format!("du -scB1 {DATA}/*/*/*/fs | tail -1 | cut -f1")]))
        .trim()
        .parse()
        .unwrap();
    assert!(
        promised.abs_diff(taken) < taken / 20,
        "the kubelet is told of {promised} bytes, and the layers take {taken}"
    );
    assert_eq!(early.exec(&["sha256sum", "/seeded/3"]), sum(3));
    drop(early);
    eventually("its mounts are gone", || (node.fuse_mounts() == 0).then_some(()));
    eventually("nothing lazy is left", || {
        rig::files(node.path(&format!("{DATA}/snapshotter")).as_ref())
            .iter()
            .all(|path| !path.ends_with("outline"))
            .then_some(())
    });
    output(node.ctr("images export --local").args(["/var/lib/exported.tar", IMAGE]));
    assert!(fs::metadata(node.path("/var/lib/exported.tar")).unwrap().len() > image.size());

    let received = node.bytes_received();
    site.registry.push("team/app", "v2", &Image::new(&[&layers[..], &[Layer::seeded(5, SIZE)]].concat()));
    node.cri_pull(&IMAGE.replace("v1", "v2"), POD);
    assert!(node.fuse_mounts() == 1 && node.bytes_received() - received < 1 << 20, "the next tag shares the layers");
    assert_eq!(site.registry.requests_from_nodes(), asked);
    assert!(!node.agent_log().contains("pod-password") && !node.agent_log().contains("ERROR"), "{}", node.agent_log());
}

#[test]
fn after_a_reboot_a_ticket_finishes_the_pull_and_without_the_proxy_the_pull_secret_does() {
    let mut site = Site::new(&Image::new(&[Layer::installed("base"), Layer::seeded(1, SIZE)]), "");
    let [mut rebooted, other] = [(); 2].map(|()| site.node(&HELD));
    [&rebooted, &other].iter().for_each(|node| node.cri_pull(IMAGE, POD));
    fs::remove_dir_all(rebooted.path("/run/soci-proxy/agent/logins")).unwrap();
    rebooted.start_agent();
    assert_eq!((read(&rebooted, IMAGE, 1), rebooted.fuse_mounts()), (sum(1), 2));
    rebooted.finish();
    assert_eq!(site.registry.requests_from_nodes(), 0);

    site.proxy.daemon.kill();
    assert_eq!(read(&other, IMAGE, 1), sum(1));
    other.finish();
    site.registry.push("team/app", "v2", &Image::new(&[Layer::installed("base"), Layer::seeded(2, SIZE)]));
    other.cri_pull(&IMAGE.replace("v1", "v2"), POD);
    assert_eq!(read(&other, &IMAGE.replace("v1", "v2"), 2), sum(2));
}

#[test]
fn ctr_pulls_lazily_and_a_denied_image_is_not_taken_from_the_registry() {
    let other = Image::new(&[Layer::seeded(2, SIZE)]);
    let Plain { node, proxy, origin, _network } =
        &plain(&[Layer::installed("base"), Layer::seeded(1, SIZE)], |origin| origin.push("team/bad", "v1", &other));
    output(node.ctr("images pull --hosts-dir /etc/containerd/certs.d").arg(IMAGE));
    assert_eq!(node.fuse_mounts(), 2);

    [IMAGE, "origin.test:5002/team/bad:v1"].iter().for_each(|image| proxy.order("deny", image));
    let said = failure(&mut node.cri_pull_command("origin.test:5002/team/bad:v1", ""));
    assert!(said.contains("operator has denied this image"), "{said}");
    proxy.admin.post("/api/v1/deny", &json!({ "digest": Layer::seeded(1, SIZE).digest })).expect(200);
    assert!(failure(node.agent_command().arg("--finish")).contains("denied"));
    let from_node = |seen: &&rig::Seen| {
        !seen.header("user-agent").unwrap_or_default().starts_with("soci-proxy")
            || seen.header("soci-proxy-node").is_some()
    };
    assert_eq!(origin.requests().iter().filter(from_node).count(), 0);
    assert!(!node.agent_log().contains("go to the registries"));
}

#[test]
fn a_damaged_index_span_or_layer_never_gives_a_wrong_file() {
    let (base, data) = (Layer::installed("base"), Layer::seeded(1, SIZE));
    let Plain { node, proxy, origin, _network } = &mut plain(&[base.clone(), data.clone()], |_| ());
    node.cri_pull(IMAGE, "");

    // The stored outline is damaged, so the layer is finished before it is used.
    fs::write(lazy_folder(node).join("outline"), "damaged").unwrap();
    node.start_agent();
    assert!(failure(node.ctr("run --rm").args([IMAGE, "refused", "true"])).contains("once its pull is finished"));
    eventually("both layers are finished", || {
        (node.agent_log().matches("finished a layer").count() == 2).then_some(())
    });
    assert_eq!(read(node, IMAGE, 1), sum(1));

    // The proxy is gone, and the registry sends other bytes for a while.
    let (name, layer) = (IMAGE.replace("v1", "v2"), Layer::seeded(2, SIZE));
    origin.push("team/app", "v2", &Image::new(&[base.clone(), layer.clone()]));
    node.cri_pull(&name, "");
    let container = node.keep_running(&name);
    origin.push_pieces("team/app", &layer.digest, vec![layer.bytes.iter().map(|byte| !byte).collect()]);
    proxy.daemon.kill();
    let mut reader = container.spawn("a reader", &["sha256sum", "/seeded/2"]);
    eventually("both are refused", || {
        ["waits for one", "unexpected commit digest"].iter().all(|text| node.agent_log().contains(text)).then_some(())
    });
    origin.push_pieces("team/app", &layer.digest, vec![layer.bytes.clone()]);
    assert!(reader.exit_status().success() && reader.log() == sum(2), "{}", reader.log());
    proxy.restart(&[]);

    // A config that lies about a diff ID gets no lazy layer, and containerd refuses the image.
    origin.push(
        "team/app",
        "v3",
        &Image::new(&[base, Layer { diff_id: rig::digest(b"other"), ..Layer::seeded(3, SIZE) }]),
    );
    assert!(failure(&mut node.cri_pull_command(&IMAGE.replace("v1", "v3"), "")).contains("wrong diff id"));
}

#[test]
fn bytes_that_were_served_and_differ_from_the_verified_ones_are_reported() {
    let Plain { node, .. } = &plain(&[Layer::installed("base"), Layer::seeded(1, SIZE)], |_| ());
    node.cri_pull(IMAGE, "");
    assert_eq!(read(node, IMAGE, 1), sum(1));
    let spans = fs::File::options().write(true).open(lazy_folder(node).join("spans")).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&spans, b"changed", 5 << 20).unwrap();
    node.finish();
    assert!(
        node.agent_log()
            .lines()
            .any(|line| line.contains("ERROR") && line.contains("seeded/1") && line.contains("other bytes"))
    );
    assert!(output(node.command(BINARY).args(["doctor", IMAGE])).contains("wrong-bytes"));
    assert_eq!(read(node, IMAGE, 1), sum(1));
}

#[test]
fn a_pull_that_waits_for_its_index_does_not_keep_other_containers_from_starting() {
    let (slow, name) =
        (Image::new(&[Layer::installed("base"), Layer::seeded(2, SIZE)]), "origin.test:5002/team/slow:v1");
    let Plain { node, origin, proxy: _proxy, _network } =
        &plain(&[Layer::installed("base"), Layer::seeded(1, SIZE)], |origin| origin.push("team/slow", "v1", &slow));
    node.cri_pull(IMAGE, "");
    node.finish();
    origin.hold_from(SIZE / 2);
    let mut pull = Daemon::start("a pull", &mut node.cri_pull_command(name, ""));
    eventually("its index is being built", || (origin.count("GET", &slow.layers[1].digest) > 0).then_some(()));

    // The end of each container makes the garbage collector ask for the lock that the pull holds.
    eventually("the pull stops waiting", || {
        assert_eq!(read(node, IMAGE, 1), sum(1));
        node.agent_log().contains("creates no other container while this pull waits").then_some(())
    });
    assert_eq!(read(node, IMAGE, 1), sum(1));
    origin.release();
    assert!(pull.exit_status().success(), "{}", pull.log());
    assert_eq!(read(node, name, 2), sum(2));
}

#[test]
fn a_killed_reader_ends_although_its_read_has_no_source() {
    let Plain { node, proxy, origin, _network } =
        &mut plain(&[Layer::installed("base"), Layer::seeded(1, SIZE)], |_| ());
    node.cri_pull(IMAGE, "");
    let container = node.keep_running(IMAGE);
    let read = |block: usize| {
        format!("echo $$ > /reader; exec dd if=/seeded/1 iflag=direct bs=4096 skip={block} count=1 of=/dev/null")
    };
    // This fetches the programs that must run later, when there is no source.
    container.exec(&["sh", "-c", &format!("kill -0 $$; {}", read(0))]);
    origin.inject(|_| Some(Fault::Status(503)));
    proxy.daemon.kill();

    let mut reader: Daemon = container.spawn("a reader", &["sh", "-c", &read(2000)]);
    reader.until("its read waits", |_| node.agent_log().contains("waits for one").then_some(()));
    container.exec(&["sh", "-c", "read reader < /reader; kill -KILL $reader"]);
    assert_eq!(reader.exit_status().code(), Some(137), "{}", reader.log());
    assert!(!node.agent_log().contains("I/O error"));
}

#[test]
fn a_full_disk_fails_a_new_pull_and_no_running_container() {
    let base = Layer::installed("base");
    let other = Image::new(&[base.clone(), Layer::seeded(2, SIZE)]);
    let Plain { node, proxy: _proxy, origin: _origin, _network } =
        &mut plain(&[base, Job::layer(1, 200)], |origin| origin.push("team/app", "v2", &other));
    // Only the agent's disk fills, so that containerd can still say what has happened.
    output(node.command("mount").args(["-t", "tmpfs", "-o", "size=400M", "disk", DATA]));
    node.start_agent();
    eventually("containerd has reconnected", || {
        node.ctr("snapshots list").output().unwrap().status.success().then_some(())
    });
    node.cri_pull(IMAGE, "");
    let container = node.keep_running(IMAGE);
    let ballast = format!("{DATA}/ballast");
    assert!(failure(node.command("dd").args(["if=/dev/zero", "bs=1M", &format!("of={ballast}")])).contains("No space"));
    let mut job = container.spawn("a job", &Job::command("0"));
    job.until("it has read much", |job| (Job::from_log(&job.log()).reads.len() > 40).then_some(()));
    let said = failure(&mut node.cri_pull_command(&IMAGE.replace("v1", "v2"), ""));
    assert!(said.to_lowercase().contains("no space left on device"), "{said}");
    assert!(failure(node.agent_command().arg("--finish")).contains("no space left on device"));

    fs::remove_file(node.path(&ballast)).unwrap();
    node.finish();
    job.until("it has read all", |job| (Job::from_log(&job.log()).reads.len() > 300).then_some(()));
    node.cri_pull(&IMAGE.replace("v1", "v2"), "");
    assert_eq!(read(node, &IMAGE.replace("v1", "v2"), 2), sum(2));
}

#[test]
fn user_data_takes_the_agent_from_the_proxy_and_without_it_leaves_a_mirror() {
    let site = Site::new(&Image::new(&[Layer::seeded(1, SIZE)]), "");
    for has_program in [true, false] {
        let mut node = site.blank_node(if has_program { Snapshotter::Agent } else { Snapshotter::Overlay });
        let mut print = Daemon::command(BINARY);
        print.args([
            "node-config",
            "--target",
            "al2023",
            "--registry",
            "origin.test:5002",
            "--ca-cert",
            &site.authority.path(),
        ]);
        print.args(["--proxy", &format!("https://{PROXY}")]);
        if !has_program {
            print.args([
                "--agent-url",
                &format!("http://{}:9/absent", Network::HOST),
                "--agent-sha256",
                &rig::digest(b""),
            ]);
        }
        let user_data = output(&mut print);
        let script = &user_data[user_data.find("#!/bin/bash").unwrap()..user_data.find("--soci-proxy--").unwrap()];
        // nodeadm has written this by then.
        node.write(
            "/etc/containerd/config.toml",
            "version = 3\nplugins.'io.containerd.cri.v1.images'.registry.config_path = '/etc/containerd/certs.d'\n",
        );
        let script = script.replace("/opt/soci-proxy", "/var/lib/opt").replace("systemctl daemon-reload", "");
        output(node.command("bash").args(["-c", &script]));
        node.start_daemons();
        node.cri_pull(IMAGE, POD);
        assert_eq!((node.fuse_mounts(), site.registry.requests_from_nodes()), (has_program.into(), 0));
    }
}
