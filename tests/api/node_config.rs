//! `node-config` and `doctor` on a folder of files.

use std::{collections::BTreeMap, env, fs, os::unix::fs::PermissionsExt, path::Path};

use rig::{Authority, Daemon, output};
use toml::Table;

use crate::{BINARY, files};

const CONTAINERD: &str = "etc/containerd/config.toml";
const HOSTS: &str = "etc/containerd/certs.d/docker.io/hosts.toml";
const SOCI: &str = "etc/soci-snapshotter-grpc/config.toml";
const NVIDIA: &str = "etc/containerd/conf.d/99-nvidia.toml";
const STOCK_UNIT: &str = "usr/lib/systemd/system/soci-snapshotter.service";
const IMPORTS: &str = "imports = ['conf.d/*']\n";
const ECR: &str = "123456789012.dkr.ecr.us-east-1.amazonaws.com";

/// What it said, as an error if it failed.
fn node_config(root: &Path, arguments: &str) -> Result<String, String> {
    let ran =
        Daemon::command(BINARY).args(["node-config", "--root"]).arg(root).args(arguments.split(' ')).output().unwrap();
    let said = String::from_utf8(ran.stderr).unwrap();
    if ran.status.success() { Ok(said) } else { Err(said) }
}

fn apply(root: &Path, more: &str) -> Result<String, String> {
    node_config(root, format!("--apply --proxy https://proxy.example:5000 --registry docker.io,{ECR} {more}").trim())
}

fn write(root: &Path, path: &str, text: &str) {
    fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
    fs::write(root.join(path), text).unwrap();
}

fn contents(root: &Path) -> BTreeMap<String, String> {
    files(root)
        .iter()
        .map(|path| (path.strip_prefix(root).unwrap().display().to_string(), fs::read_to_string(path).unwrap()))
        .collect()
}

fn lived_in() -> tempfile::TempDir {
    let root = rig::scratch();
    for (path, text) in [
        (
            CONTAINERD,
            "# ours\r\nversion = 2\r\n[plugins.'io.containerd.grpc.v1.cri'.containerd]\r\n  snapshotter = 'zfs' # was tuned\r\n  default_runtime_name = 'nvidia'\r\n",
        ),
        (
            HOSTS,
            "server = 'https://registry-1.docker.io'\n\n# the old one\n[host.'https://old.example']\n[host.'https://old.example'.header]\nx = 'y'\n",
        ),
        ("etc/containerd/certs.d/_default/hosts.toml", "[host.'https://any.example']\n"),
        (
            SOCI,
            "debug = true\nblob = { max_retries = 3 }\n\n# theirs\n[[resolver.host.'docker.io'.mirrors]]\nhost = 'https://old.example'\n",
        ),
        ("var/lib/kubelet/config.yaml", "kind: KubeletConfiguration # mine\nimageServiceEndpoint: \"\"\n"),
        ("root/.docker/config.json", "{\"auths\": {\"a\": {\"auth\": \"c2VjcmV0\"}}}"),
        ("usr/bin/docker-credential-ecr-login", ""),
    ] {
        write(root.path(), path, text);
    }
    root
}

#[test]
fn the_examples_are_what_the_generator_prints() {
    for (name, arguments) in [
        ("containerd-1.7.txt", "--pull containerd --containerd 1.7"),
        ("containerd-2.txt", "--pull containerd"),
        ("lazy.txt", "--pull lazy"),
        ("stock.txt", "--no-agent"),
        ("parallel.txt", "--pull parallel"),
        ("al2023.mime", "--target al2023"),
        ("karpenter.yaml", "--target karpenter"),
        ("bottlerocket.toml", "--target bottlerocket"),
        ("bottlerocket-dns.toml", "--target bottlerocket --way dns"),
    ] {
        let proxy = if arguments.contains("dns") { "https://10.0.0.5" } else { "https://proxy.example:5000" };
        let printed = output(
            Daemon::command(BINARY)
                .args(["node-config", "--proxy", proxy, "--registry", ECR, "--registry", "docker.io"])
                .args(arguments.split(' ')),
        );
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/node").join(name);
        if env::var_os("UPDATE_EXAMPLES").is_some() {
            fs::write(&path, &printed).unwrap();
        }
        assert_eq!(printed, fs::read_to_string(path).unwrap(), "UPDATE_EXAMPLES=1 rewrites {name}");
        assert!(!name.ends_with(".toml") || printed.parse::<Table>().is_ok());
    }
}

#[test]
fn applying_keeps_what_was_there_can_be_repeated_and_is_undone_exactly() {
    let folder = lived_in();
    let (root, before) = (folder.path(), contents(folder.path()));
    fs::set_permissions(root.join(SOCI), fs::Permissions::from_mode(0o600)).unwrap();
    apply(root, "--no-agent").unwrap();
    let applied = contents(root);
    for (path, parts) in [
        (CONTAINERD, &["# ours", "snapshotter = \"soci\" # was tuned", "'nvidia'"][..]),
        (HOSTS, &["server =", "proxy.example", "# the old one", "old.example", "x = 'y'"]),
        (&format!("etc/containerd/certs.d/{ECR}/hosts.toml"), &["proxy.example", "any.example"]),
        (SOCI, &["debug = true", "max_retries = 70", "http://registry-1.docker.io", "# theirs", "old.example"]),
        ("var/lib/kubelet/config.yaml", &["# mine\nimageServiceEndpoint: unix:///run/soci"]),
        ("root/.docker/config.json", &["c2VjcmV0", "ecr-login"]),
    ] {
        let in_order = parts.iter().try_fold(&*applied[path], |rest, part| Some(rest.split_once(part)?.1));
        assert!(
            in_order.is_some() && (!path.ends_with(".toml") || applied[path].parse::<Table>().is_ok()),
            "{}",
            applied[path]
        );
    }
    assert_eq!(fs::metadata(root.join(SOCI)).unwrap().permissions().mode() & 0o777, 0o600);

    assert!(apply(root, "--no-agent").unwrap().contains("Nothing needed changing"));
    apply(root, "--pull containerd").unwrap();
    assert_eq!(contents(root)[SOCI], before[SOCI]);
    apply(root, "--no-agent").unwrap();
    assert_eq!(contents(root), applied);
    for _ in ["once", "again"] {
        node_config(root, "--remove").unwrap();
        assert_eq!(contents(root), before);
    }
}

#[test]
fn removing_leaves_what_others_have_changed_since() {
    let folder = lived_in();
    let (root, before) = (folder.path(), contents(folder.path()));
    apply(root, "--no-agent").unwrap();
    let later = |path: &str, text: &str| match path.rsplit('.').next() {
        Some("json") => text.replacen('{', "{\"later\": 1,", 1),
        Some("yaml") => format!("later: 1\n{text}"),
        _ => format!("later = 1\n{text}"),
    };
    let edited: Vec<_> = before.keys().filter(|path| path.contains('.')).collect();
    edited.iter().for_each(|path| write(root, path, &later(path, &contents(root)[*path])));
    node_config(root, "--remove").unwrap();
    assert!(contents(root).keys().eq(before.keys()));
    for path in edited {
        let [left, expected] = [contents(root)[path].clone(), later(path, &before[path])];
        match path.rsplit('.').next() {
            Some("toml") => assert_eq!(left.parse::<Table>(), expected.parse()),
            Some("json") => {
                assert_eq!(left.parse::<serde_json::Value>().unwrap(), expected.parse::<serde_json::Value>().unwrap())
            }
            _ => assert_eq!(left, expected),
        }
    }
}

#[test]
fn a_file_that_cannot_be_merged_is_named_and_nothing_is_touched() {
    for (path, text, cause) in [
        (SOCI, "a = 1\n\npassword = hunter2\n", "config.toml:3: "),
        (HOSTS, "[host\n", "hosts.toml:1: "),
        ("root/.docker/config.json", "{\n\"hunter2\"}", "config.json:2: "),
        (SOCI, "blob = 1", "blob is not a table"),
        (CONTAINERD, "disabled_plugins = ['other']", "version 1, and has the unknown plugin \"other\""),
        (
            CONTAINERD,
            "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry.mirrors.'../a']",
            "no registry's name",
        ),
        (
            CONTAINERD,
            "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.kata]\nsnapshotter = 'nydus'",
            "\"kata\" has",
        ),
        (
            STOCK_UNIT,
            "[Service]\nEnvironment=HTTPS_PROXY=http://u:hunter2@gate NO_PROXY=.amazonaws.com",
            "NO_PROXY has",
        ),
    ] {
        let root = lived_in();
        write(root.path(), path, text);
        let (before, said) = (contents(root.path()), apply(root.path(), "--no-agent --containerd 1.7").unwrap_err());
        assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
        assert_eq!(contents(root.path()), before);
    }
}

#[test]
fn arguments_stay_text_and_credentials_stay_in_tls() {
    let root = rig::scratch();
    for (arguments, cause) in [
        ("--proxy https://a$(b) --registry a.b", "--proxy"),
        ("--proxy https://a/%h --registry a.b", "--proxy"),
        ("--proxy https://u:hunter2@a --registry a.b", "--proxy"),
        ("--proxy https://a --registry ../x", "--registry"),
        ("--proxy https://a --registry a\"]\nx", "--registry"),
        ("--proxy https://a --registry a.b --cluster a:\"", "--cluster"),
        ("--proxy http://a --registry a.b", "--plain-http"),
        ("--proxy https://a --registry a.b --agent-url https://a/$(b) --agent-sha256 00", "--agent-url"),
        ("--proxy https://a --registry a.b --agent-url https://a/b?key=hunter2 --agent-sha256 00", "--agent-url"),
        ("--proxy https://a --registry a.b --agent-url https://a/b --agent-sha256 *)", "--agent-sha256"),
        ("--proxy https://a --tls-name a;b", "--tls-name"),
        ("--registry a.b", "--proxy"),
        ("--proxy https://a:5000 --registry a.b --way dns", "443"),
        ("--proxy https://a --registry a.b --target bottlerocket --pull lazy", "cannot be lazy"),
    ] {
        let said = node_config(root.path(), &format!("--apply {arguments}")).unwrap_err();
        assert!(said.contains(cause) && !said.contains("hunter2") && contents(root.path()).is_empty(), "{said}");
    }
    let (authority, own) = (Authority::default(), rig::scratch());
    let key = fs::read_to_string(authority.issue(&["a"]).key).unwrap();
    write(own.path(), "bundle", &format!("END\n{key}{}", authority.pem()));
    apply(root.path(), &format!("--ca-cert {}/bundle", own.path().display())).unwrap();
    assert_eq!(contents(root.path())["etc/soci-proxy/certs/ca.crt"], authority.pem());
}

/// A script that prints a version as the real program does.
fn install(root: &Path, program: &str, version: &str) {
    let (path, words) = (
        format!("usr/bin/{program}"),
        if program == "containerd" { "github.com/containerd/containerd/v2" } else { "version" },
    );
    write(root, &path, &format!("#!/bin/sh\necho {program} {words} v{version} 0a1b2c"));
    fs::set_permissions(root.join(path), fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn the_installed_versions_decide_what_is_written() {
    let root = rig::scratch();
    install(root.path(), "containerd", "1.7.27");
    for (version, arguments, refusal) in [
        ("0.14.1", "", Some("before 0.15")),
        ("0.14.1", "--way dns", None),
        ("0.13.0", "--way dns", Some("before 0.14")),
        ("0.13.0", "--way dns --pull parallel", None),
        ("0.15.0", "", None),
    ] {
        install(root.path(), "soci-snapshotter-grpc", version);
        let said =
            node_config(root.path(), format!("--apply --no-agent --proxy https://a --registry a.b {arguments}").trim());
        assert!(refusal.map_or(said.is_ok(), |cause| said.clone().unwrap_err().contains(cause)), "{said:?}");
    }
    assert!(contents(root.path())[CONTAINERD].starts_with("version = 2"));
}

/// A folder with these files after `node-config`, and a check of the doctor's status and words.
fn configured(version: &str, files: &[(&str, &str)]) -> (tempfile::TempDir, impl Fn(&Path, i32, &str) + use<>) {
    let (root, (origin, proxy)) = (rig::scratch(), crate::start(&[]));
    origin.push("app", "v1", &rig::Image::new(&[rig::Layer::seeded(1, 2 << 20)]));
    files.iter().for_each(|(path, text)| write(root.path(), path, text));
    let arguments =
        format!("--apply --no-agent --proxy http://{} --registry origin.test --containerd {version}", proxy.address);
    node_config(root.path(), &arguments).unwrap();
    let doctor_says = move |root: &Path, status, said: &str| {
        let _running = (&origin, &proxy);
        let ran = Daemon::command(BINARY).args(["doctor", "origin.test/app:v1", "--root"]).arg(root).output().unwrap();
        let printed = String::from_utf8(ran.stdout).unwrap();
        assert!(ran.status.code() == Some(status) && printed.contains(said), "{printed}");
    };
    (root, doctor_says)
}

#[test]
fn the_doctor_knows_which_versions_take_the_referrers_capability_and_the_forward_way() {
    let (root, doctor_says) = configured("2", &[]);
    let hosts = "etc/containerd/certs.d/origin.test/hosts.toml";
    write(root.path(), hosts, &contents(root.path())[hosts].replace("\"resolve\"", "\"resolve\", \"referrers\""));
    for (program, version, status, said) in [
        ("containerd", "2.1.9", 1, "Problem (capability)"),
        ("containerd", "2.2.0", 0, "would start lazily"),
        ("soci-snapshotter-grpc", "0.14.1", 1, "Problem (old-snapshotter)"),
        ("soci-snapshotter-grpc", "0.15.0", 0, "would start lazily"),
    ] {
        install(root.path(), program, version);
        doctor_says(root.path(), status, said);
    }
}

/// NVIDIA's toolkit writes such a file: a copy of CRI's settings as they were, with its runtime added.
fn drop_in(version: u8, snapshotter: &str) -> String {
    let table = if version == 2 { "grpc.v1.cri'.containerd" } else { "cri.v1.images'" };
    format!(
        "version = {version}\n[plugins.'io.containerd.{table}]\nsnapshotter = '{snapshotter}'\n\
         disable_snapshot_annotations = true\n[plugins.'io.containerd.{table}.runtimes.nvidia]\n"
    )
}

#[test]
fn an_import_that_would_override_our_settings_gets_them_too() {
    for (containerd, version) in [("1.7.27", 2), ("2.2.0", 3), ("2.3.0", 4)] {
        let files =
            [(CONTAINERD, &*format!("version = {version}\n{IMPORTS}")), (NVIDIA, &drop_in(version, "overlayfs"))];
        let (root, doctor_says) = configured(if version == 2 { "1.7" } else { "2" }, &files);
        install(root.path(), "containerd", containerd);
        doctor_says(root.path(), 0, "would start lazily");
        write(root.path(), NVIDIA, files[1].1);
        doctor_says(root.path(), 1, "Problem (snapshotter-unused)");
        node_config(root.path(), "--remove").unwrap();
        assert!(files.iter().all(|(path, text)| contents(root.path())[*path] == *text));
    }
}

#[test]
fn removing_leaves_nothing_that_names_the_snapshotter() {
    for (name, arguments) in [("soci-proxy", ""), ("soci", "--no-agent")] {
        let (root, table) = (rig::scratch(), format!("[proxy_plugins.{name}]"));
        write(root.path(), CONTAINERD, &format!("version = 3\n{IMPORTS}"));
        apply(root.path(), arguments).unwrap();
        write(
            root.path(),
            CONTAINERD,
            &contents(root.path())[CONTAINERD].replace(&table, &format!("{table}\nplatform = ''")),
        );
        write(root.path(), NVIDIA, &drop_in(3, name));
        node_config(root.path(), "--remove").unwrap();
        let left = contents(root.path());
        assert!(left.values().all(|text| !text.contains("soci")) && left[NVIDIA].contains("nvidia"), "{left:?}");
    }
}

#[test]
fn the_agent_keeps_its_data_with_containerds_and_leaves_the_kubelet_and_a_stock_setup_alone() {
    let folder = lived_in();
    let root = folder.path();
    write(root, CONTAINERD, "version = 3\nroot = '/data/containerd'\n[grpc]\naddress = '/run/other.sock'\n");
    let before = contents(root);
    apply(root, "").unwrap();
    let applied = contents(root);
    let agent: Table = applied["etc/soci-proxy/agent.toml"].parse().unwrap();
    let places = ["data", "containerd"].map(|key| agent[key].as_str().unwrap());
    assert_eq!(places, ["/data/containerd/io.containerd.snapshotter.v1.soci-proxy", "/run/other.sock"]);
    assert!([SOCI, "var/lib/kubelet/config.yaml"].iter().all(|path| applied[*path] == before[*path]));
    assert!(applied[HOSTS].find("127.0.0.1:1003").unwrap() < applied[HOSTS].find("old.example").unwrap());
    node_config(root, "--remove").unwrap();
    assert_eq!(contents(root), before);

    apply(root, "--no-agent").unwrap();
    let stock = contents(root);
    assert!(apply(root, "").unwrap_err().contains("node-config --remove"));
    assert_eq!(contents(root), stock);
}

#[test]
fn a_config_of_version_4_keeps_its_version_and_gives_its_socket() {
    let root = rig::scratch();
    write(root.path(), CONTAINERD, IMPORTS);
    write(root.path(), NVIDIA, "version = 4\n[plugins.'io.containerd.server.v1.grpc']\naddress = '/run/other.sock'\n");
    apply(root.path(), "--no-agent").unwrap();
    let written = contents(root.path());
    assert!(written[CONTAINERD].contains("version = 4") && written[SOCI].matches("/run/other.sock").count() == 2);
    write(root.path(), CONTAINERD, "version = '2'\n");
    assert!(apply(root.path(), "--no-agent").unwrap_err().contains("in quotes"));
    write(root.path(), CONTAINERD, "version = 5\n");
    assert!(apply(root.path(), "--no-agent").unwrap_err().contains("version 5"));
}

#[test]
fn pods_get_user_namespaces_only_where_their_end_cannot_break_others() {
    for (arguments, is_offered) in [("", true), ("--pull parallel", true), ("--no-agent", false)] {
        let root = rig::scratch();
        apply(root.path(), arguments).unwrap();
        assert_eq!(contents(root.path())[CONTAINERD].contains("remap-ids"), is_offered, "{arguments}");
    }
}

#[test]
fn the_agent_is_downloaded_only_with_the_right_checksum() {
    let (origin, root, program) = (rig::Origin::start(), rig::scratch(), rig::Layer::seeded(1, 1000));
    origin.push("app", "v1", &rig::Image::new(std::slice::from_ref(&program)));
    let (url, other) = (format!("{}/v2/app/blobs/{}", origin.url(), program.digest), rig::digest(b""));
    for (sums, is_installed) in
        [(other.clone(), false), (format!("{other},{}", program.digest[7..].to_uppercase()), true)]
    {
        apply(root.path(), &format!("--agent-url {url} --agent-sha256 {sums}")).unwrap();
        let (script, place) = (&contents(root.path())["etc/soci-proxy/fetch-agent.sh"], rig::scratch());
        let script = script.replace("/usr/local/bin", place.path().to_str().unwrap());
        let ran = Daemon::command("sh").args(["-c", &script]).output().unwrap();
        let installed = fs::read(place.path().join("soci-proxy")).ok();
        assert_eq!(
            (ran.status.success(), installed),
            (is_installed, is_installed.then(|| program.bytes.to_vec())),
            "{ran:?}"
        );
    }
}

#[test]
fn the_mirrors_and_tls_settings_of_containerd_1_7_move_to_files_and_come_back() {
    let (root, table) = (rig::scratch(), "[plugins.cri.registry");
    let config = format!(
        "{table}.mirrors]\n'docker.io'.endpoint = ['one.test/v2/hub', 'http://two.test']\n'*'.endpoint = ['https://any.test']\n\
         'plain.test:5000'.endpoint = ['http://plain.test:5000']\n\
         {table}.configs.'one.test']\ntls = {{ ca_file = '/ca', cert_file = '/c', key_file = '/k' }}\nauth.password = 'p'\n\
         {table}.configs.'own.test'.tls]\ninsecure_skip_verify = true\n"
    );
    write(root.path(), CONTAINERD, &config);
    apply(root.path(), "--containerd 1.7").unwrap();
    let (written, both) = (contents(root.path()), "capabilities = ['pull', 'resolve']");
    let ours = format!("[host.'http://127.0.0.1:1003']\n{both}\n");
    let (one, any) = ("ca = '/ca'\nclient = [['/c', '/k']]", format!("[host.'https://any.test']\n{both}\n"));
    for (name, expected) in [
        (
            "docker.io",
            format!(
                "{ours}[host.'https://one.test/v2/hub']\n{both}\noverride_path = true\n{one}\n[host.'http://two.test']\n{both}"
            ),
        ),
        ("plain.test:5000", format!("server = 'http://plain.test:5000'\n[host.'http://plain.test:5000']\n{both}")),
        ("own.test", format!("skip_verify = true\n{any}")),
        ("_default", any.clone()),
        (ECR, format!("{ours}{any}")),
    ] {
        let text = &written[&HOSTS.replace("docker.io", name)];
        let order = |text: &str| {
            Vec::from_iter(text.lines().filter(|line| line.starts_with("[host")).map(|own| own.replace('"', "'")))
        };
        assert_eq!((text.parse::<Table>(), order(text)), (expected.parse(), order(&expected)), "{name}");
    }
    let main = &written[CONTAINERD];
    assert!(
        main.contains("version = 2") && main.contains("password") && !main.contains("tls") && !main.contains("mirrors"),
        "{main}"
    );

    write(root.path(), CONTAINERD, &format!("later = 1\n{main}"));
    node_config(root.path(), "--remove").unwrap();
    let left = contents(root.path());
    assert_eq!((left.len(), left[CONTAINERD].parse::<Table>()), (1, format!("later = 1\n{config}").parse()));
}

#[test]
fn a_copy_of_a_registrys_settings_still_finds_its_certificates() {
    let root = rig::scratch();
    write(
        root.path(),
        "etc/docker/certs.d/docker.io/hosts.toml",
        "ca = 'ca.crt'\n[host.'a.test']\nclient = [['../c', '/k']]\n",
    );
    apply(root.path(), "").unwrap();
    let copy = &contents(root.path())[HOSTS];
    assert!(
        copy.contains("\"/etc/docker/certs.d/docker.io/ca.crt\"") && copy.contains("docker.io/../c\", \"/k\""),
        "{copy}"
    );
}

#[test]
fn the_stock_snapshotter_keeps_its_exemptions_and_follows_containerd_to_a_data_disk() {
    let (root, drop_in) = (rig::scratch(), "etc/systemd/system/soci-snapshotter.service.d/soci-proxy.conf");
    write(root.path(), CONTAINERD, "version = 3\nroot = '/data/containerd'\n");
    write(root.path(), STOCK_UNIT, "[Service]\nExecStart=/usr/bin/soci --address fd://\n");
    write(
        root.path(),
        "etc/systemd/system.conf.d/proxy.conf",
        "[Manager]\nDefaultEnvironment=\"no_proxy=.corp, 10.0.0.0/8\" HTTPS_PROXY=gate\n",
    );
    apply(root.path(), "--no-agent").unwrap();
    let (written, data) = (contents(root.path()), "/data/containerd/io.containerd.snapshotter.v1.soci");
    for (path, part) in
        [(drop_in, "::/32,.corp,10.0.0.0/8\n"), (drop_in, &format!("fd:// --root {data}\n")), (CONTAINERD, data)]
    {
        assert!(written[path].contains(part), "{}", written[path]);
    }
    // Images that it has already stay where they are.
    write(root.path(), "var/lib/soci-snapshotter-grpc/snapshotter/snapshots/1/file", "");
    apply(root.path(), "--no-agent").unwrap();
    assert!(contents(root.path()).values().all(|text| !text.contains(data)));
}

#[test]
fn the_agents_data_follows_overlayfs_to_a_folder_of_its_own() {
    let root = rig::scratch();
    write(
        root.path(),
        CONTAINERD,
        "version = 3\n[plugins.'io.containerd.snapshotter.v1.overlayfs']\nroot_path = '/fast'\n",
    );
    apply(root.path(), "").unwrap();
    let written = contents(root.path());
    assert!(
        [CONTAINERD, "etc/soci-proxy/agent.toml"].iter().all(|path| written[*path].contains("\"/fast/soci-proxy\""))
    );
}

#[test]
fn a_k3s_that_cannot_take_a_drop_in_is_left_alone() {
    let config = "var/lib/rancher/k3s/agent/etc/containerd/config.toml";
    for (text, arguments, cause) in [
        (None, "", "start k3s or RKE2 once"),
        (Some("version = 2"), "--containerd 1.7", "upgrade them"),
        (Some("version = 3\nimports = ['/one.toml']"), "", "only single files"),
        (Some("version = 3\n[plugins.'io.containerd.cri.v1.images'.registry.mirrors.'a.b']"), "", "registries.yaml"),
    ] {
        let root = rig::scratch();
        write(root.path(), "etc/systemd/system/multi-user.target.wants/k3s.service", "");
        text.inspect(|text| write(root.path(), config, text));
        let (before, said) = (contents(root.path()), apply(root.path(), arguments).unwrap_err());
        assert!(said.contains(cause) && contents(root.path()) == before, "{said}");
    }
}

#[test]
fn full_pulls_go_through_the_transfer_service_unless_the_node_stands_in_its_way() {
    let config = |more: &str| format!("version = 3\n[plugins.'io.containerd.cri.v1.images']\n{more}\n");
    for (version, more, file, obstacle) in [
        ("2.2.3", "", "etc/other", None),
        ("2.3.0", "max_concurrent_downloads = 3", "etc/other", None),
        ("2.0.5", "", "etc/other", Some("needs containerd 2.2.3")),
        ("2.2.3", "discard_unpacked_layers = true", "etc/other", Some("sets discard_unpacked_layers")),
        ("2.2.3", "max_concurrent_downloads = 5", "etc/other", Some("sets max_concurrent_downloads")),
        ("2.2.3", "snapshotter = 'zfs'", "etc/other", Some("sets snapshotter")),
        ("2.2.3", "", "etc/docker/certs.d/a.test/ca.crt", Some("ignore /etc/docker/certs.d")),
    ] {
        let root = rig::scratch();
        install(root.path(), "containerd", version);
        write(root.path(), CONTAINERD, &config(more));
        write(root.path(), file, "");
        let numbers = |table: &str| {
            let read: Table = contents(root.path())[CONTAINERD].parse().unwrap();
            ["max_concurrent_downloads", "max_concurrent_unpacks"]
                .map(|key| read["plugins"][table].get(key)?.as_integer())
        };
        let (cri, transfer) = ("io.containerd.cri.v1.images", "io.containerd.transfer.v1.local");
        apply(root.path(), "--pull containerd").unwrap();
        assert_eq!(numbers(if obstacle.is_some() { cri } else { transfer }), [Some(20), None], "{version} {more}");
        assert_eq!(contents(root.path())[CONTAINERD].contains("certs.d:"), obstacle.is_some());
        match (apply(root.path(), "--pull containerd --parallel-unpack"), obstacle) {
            (Err(said), Some(obstacle)) => assert!(said.contains(obstacle), "{said}"),
            (Ok(_), None) => assert!(numbers(transfer) == [Some(20), Some(12)] && numbers(cri)[0] != Some(20)),
            other => panic!("{other:?}"),
        }
    }
    let root = rig::scratch();
    install(root.path(), "containerd", "2.2.2");
    assert!(
        apply(root.path(), "--pull containerd --parallel-unpack").unwrap_err().contains("2.2.3"),
        "it loses whiteouts"
    );
    assert!(apply(root.path(), "--parallel-unpack").unwrap_err().contains("goes with --pull containerd"));
    for (arguments, has_chunks) in [("--pull containerd", false), ("--pull containerd --parallel-fetch", true)] {
        apply(root.path(), arguments).unwrap();
        assert_eq!(contents(root.path())[CONTAINERD].contains("concurrent_layer_fetch_buffer = 16777216"), has_chunks);
    }
    let user_data = "node-config --proxy https://a.test --target bottlerocket --parallel-unpack";
    assert!(output(Daemon::command(BINARY).args(user_data.split(' '))).contains("max-concurrent-unpacks = 12\n"));
}
