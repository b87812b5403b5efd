//! What is in `deploy/`, and the Dockerfile, as far as that goes without AWS or a Docker engine. The chart runs in `tests/cluster`.

use std::{fs, path::Path, process::Command};

use rig::{Authority, Client, Daemon, Image, Layer, Network, Origin, installed, output};
use serde_json::Value;

use crate::{BINARY, deployed};

fn helm(verb: &str, values: &[&str]) -> Command {
    let mut command = Daemon::command(installed("bin/helm"));
    command.arg(verb).arg(deployed("helm/soci-proxy")).arg("--kube-version=1.33.0");
    command.args(
        ["image.repository=registry.test/team/soci-proxy"].iter().chain(values).flat_map(|value| ["--set", value]),
    );
    command
}

fn render(values: &[&str], folder: &Path) -> Vec<Value> {
    output(helm("lint", values).arg("--strict"));
    fs::write(folder.join("rendered"), output(&mut helm("template", values))).unwrap();
    let to_json = "import json, sys, yaml; json.dump(list(yaml.safe_load_all(open(sys.argv[1]))), sys.stdout)";
    let mut python = Daemon::command(installed("python/bin/python"));
    serde_json::from_str(&output(python.args(["-c", to_json]).arg(folder.join("rendered")))).unwrap()
}

#[test]
fn the_binary_loads_what_the_chart_renders() {
    let (_network, folder, authority) = (Network::enter(), rig::scratch(), Authority::default());
    let full = [
        "replicas=3,bucket=s3://cache/soci,region=us-east-1,access=passthrough,tls.secret=tls,monitoring.enabled=true",
        "upstreams={123456789012.dkr.ecr.us-east-1.amazonaws.com,local=http://127.0.0.1:9}",
        "warm.images={local/app:v1,local/other:v2},warm.pods.enabled=true,warm.pods.repositories={local/**}",
        "config=tag_ttl = '5s',serviceAccount.roleArn=arn:aws:iam::123456789012:role/proxy",
    ];
    let own = ["config=lazy_zstd = true\nredirect = 'never'"];
    for (values, expected) in
        [(&[][..], r#"cache_size = "200GiB""#), (&full, r#"tag_ttl = "5s""#), (&own, "\nlazy_zstd = true")]
    {
        let objects = render(values, folder.path());
        let find = |kind: &str| objects.iter().find(|object| object["kind"] == kind);
        let issued = authority.issue(&["proxy.test"]);
        for (name, content) in [
            ("config/config.toml", find("ConfigMap").unwrap()["data"]["config.toml"].as_str().unwrap().into()),
            ("tls/tls.crt", fs::read_to_string(&issued.cert).unwrap()),
            ("tls/tls.key", fs::read_to_string(&issued.key).unwrap()),
        ] {
            fs::create_dir_all(folder.path().join(name).parent().unwrap())
                .and_then(|()| fs::write(folder.path().join(name), content))
                .unwrap();
        }
        let variables =
            find("StatefulSet").unwrap()["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap();
        let mut check = Daemon::command(BINARY);
        check.envs(rig::aws_variables("http://127.0.0.1:9")).args([
            "check-config",
            "--listen",
            ":5000",
            "--cache-dir",
            "/cache",
        ]);
        for variable in variables {
            let value = variable["value"]
                .as_str()
                .unwrap_or("a secret")
                .replace("/etc/soci-proxy", folder.path().to_str().unwrap());
            check.env(variable["name"].as_str().unwrap(), value);
        }
        let shown = output(&mut check);
        assert!(shown.contains(expected) && shown.contains("index = false"), "{shown}");
        assert!(shown.contains(r#"access = "passthrough""#) && shown.contains("tls.crt"), "{shown}");
        assert_eq!(shown.contains(r#"plain_http = "anonymous""#), values != full);
        assert_eq!(shown.contains("lazy_zstd = true"), values == own);
        assert_eq!(shown.contains(r#"redirect = "background""#), values != own);
        assert_eq!(
            find("PrometheusRule").is_some_and(|rules| rules["spec"]["groups"][0]["rules"].is_array()),
            values == full
        );
    }
}

#[test]
fn the_chart_refuses_mistakes() {
    for (value, named) in [
        ("replicas=3", "bucket"),
        ("replica=3", "replica"),
        ("bucket=cache", "bucket"),
        ("image.repository=", "repository"),
        ("cache.size=200", "size"),
        ("image.digest=latest", "digest"),
        ("service.internal=true", "LoadBalancer"),
        ("nodes.enabled=true,access=passthrough,nodes.proxy=http://proxy.test", "in clear"),
        ("tls.secret=tls,tls.issuerRef.name=internal", "either"),
        ("nodes.enabled=true,upstreams={*.azurecr.io}", "nodes.registries"),
    ] {
        let ran = helm("template", &[value]).output().unwrap();
        assert!(!ran.status.success() && String::from_utf8_lossy(&ran.stderr).contains(named), "{value}: {ran:?}");
    }
}

#[test]
fn the_chart_yields_to_cert_manager_and_to_the_operators_own_settings() {
    let folder = rig::scratch();
    let variable = |values: &str, name: &str| {
        let set = render(&[values], folder.path()).into_iter().find(|object| object["kind"] == "StatefulSet").unwrap();
        let all = set["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap().iter();
        Vec::from_iter(
            all.filter(|own| own["name"] == format!("SOCI_PROXY_{name}")).map(|own| own["value"].as_str().unwrap()),
        )
        .join(",")
    };
    for (values, name, expected) in [
        ("config=access = 'open'", "ACCESS", ""),
        ("env[0].name=SOCI_PROXY_ACCESS,env[0].value=open", "ACCESS", "open"),
        ("config=tls_cert = '/mine'", "TLS_CERT", ""),
        ("access=passthrough,nodes.enabled=true", "PLAIN_HTTP", "anonymous"),
        ("access=passthrough,nodes.enabled=true,nodes.plainHttp=true", "PLAIN_HTTP", "always"),
    ] {
        assert_eq!(variable(values, name), expected, "{values}");
    }
    let objects =
        render(&["tls.issuerRef.name=internal,nodes.enabled=true,nodes.proxy=https://10.0.0.5:5000"], folder.path());
    let spec = &objects.iter().find(|object| object["kind"] == "Certificate").unwrap()["spec"];
    let arguments = objects.iter().find(|object| object["kind"] == "DaemonSet").unwrap().to_string();
    assert!(arguments.contains(&format!("--tls-name={}", spec["dnsNames"][0].as_str().unwrap())));
    assert!(
        arguments.contains(&format!("\"secretName\":{}", spec["secretName"])) && spec["ipAddresses"][0] == "10.0.0.5"
    );
    assert!(objects.iter().all(|object| object["type"] != "kubernetes.io/tls"));
}

#[test]
fn a_cache_on_the_kubelets_disk_leaves_it_a_fifth() {
    let (_network, origin, folder) = (Network::enter(), Origin::start(), rig::scratch());
    let image = Image::new(&Vec::from_iter((0..6).map(|seed| Layer::seeded(seed, 20 << 20))));
    origin.push("app", "v1", &image);
    for (watched, margin) in [("hosts", 20..=30), ("/proc", 3..=14)] {
        let script = r#"mount -t tmpfs -o size=100M disk . && cd "$PWD" && touch hosts && exec "$@""#;
        let mut serve = Daemon::command("unshare");
        serve.args([
            "--mount",
            "sh",
            "-c",
            script,
            "sh",
            BINARY,
            "serve",
            "--cache-dir",
            "cache",
            "--kubelet-disk",
            watched,
        ]);
        let mut proxy = Daemon::start(
            "the proxy",
            serve.args(["--upstream", &format!("a.test={}", origin.url())]).current_dir(&folder),
        );
        proxy.until("it listens", |proxy| proxy.log().contains("Admin on").then_some(()));
        for layer in &image.layers {
            Client::new("127.0.0.1:5000").get(&format!("/v2/app/blobs/{}", layer.digest)).expect(200);
        }
        let disk = rustix::fs::statvfs(format!("/proc/{}/cwd", proxy.pid())).unwrap();
        let free = disk.f_bavail * 100 / disk.f_blocks;
        assert!(margin.contains(&free), "{free}% are free");
    }
}

#[test]
fn by_default_nodes_pull_through_the_proxy_from_all_its_upstreams() {
    let folder = rig::scratch();
    let objects = render(&["nodes.enabled=true,monitoring.enabled=true"], folder.path());
    let set = objects.iter().find(|object| object["kind"] == "DaemonSet").unwrap();
    let mut arguments = set["spec"]["template"]["spec"]["containers"][0]["args"].as_array().unwrap().iter();
    let registries = arguments.find_map(|argument| argument.as_str()?.strip_prefix("--registry=")).unwrap();
    let shown: toml::Table =
        output(Daemon::command(BINARY).args(["check-config", "--cache-dir", "/cache"])).parse().unwrap();
    let upstreams = shown["upstream"].as_array().unwrap().iter().map(|upstream| upstream["name"].as_str().unwrap());
    assert_eq!(registries, Vec::from_iter(upstreams).join(","));
}

/// The DaemonSet copies the binary to nodes, and Amazon Linux 2023 has glibc 2.34.
#[test]
fn the_binary_needs_no_newer_glibc_than_nodes_have() {
    let needs = output(Command::new("objdump").arg("--private-headers").arg(BINARY));
    let minors = needs.split("GLIBC_2.").skip(1).filter_map(|rest| rest.split(['.', '\n']).next()?.parse::<u32>().ok());
    let built_on = output(Command::new("getconf").arg("GNU_LIBC_VERSION"));
    // The image is built on Debian 12. A later glibc adds needs of its own.
    let allowed = if built_on.trim() == "glibc 2.36" { 34 } else { built_on.trim()[8..].parse().unwrap() };
    assert!(minors.max().unwrap() <= allowed, "{needs}");
}

#[test]
fn the_templates_pass_cfn_lint() {
    let _network = Network::enter();
    let templates = ["service", "endpoint"].map(|name| deployed(&format!("cloudformation/{name}.yaml")));
    output(
        Daemon::command(installed("python/bin/cfn-lint")).args(["--include-checks", "I", "--template"]).args(templates),
    );
}

#[test]
fn the_template_opens_the_admin_port_only_behind_tls_or_to_named_scrapers_and_leaves_lazy_zstd_off() {
    let to_json =
        "import json, sys; from cfnlint.decode import cfn_yaml; json.dump(cfn_yaml.load(sys.argv[1]), sys.stdout)";
    let mut python = Daemon::command(installed("python/bin/python"));
    let template: Value =
        serde_json::from_str(&output(python.args(["-c", to_json]).arg(deployed("cloudformation/service.yaml"))))
            .unwrap();
    let properties = |name: &str| &template["Resources"][name]["Properties"];
    let rules = properties("ReplicaGroup")["SecurityGroupIngress"].as_array().unwrap();
    let admitted = rules.iter().filter(|rule| rule.to_string().contains("5001")).map(|rule| {
        let rule = &rule["Fn::If"][1];
        rule["SourceSecurityGroupId"]["Ref"].as_str().or(rule["CidrIp"]["Ref"].as_str())
    });
    assert_eq!(Vec::from_iter(admitted), [Some("AdminGroup"), Some("MetricsCidr")]);
    assert_eq!(properties("AdminListener")["Protocol"], "TLS");
    assert_eq!(["MetricsCidr", "LazyZstd"].map(|name| &template["Parameters"][name]["Default"]), ["", "false"]);
}

#[test]
fn systemd_accepts_the_unit_and_rates_it_as_hardened() {
    let (folder, unit) = (rig::scratch(), fs::read_to_string(deployed("systemd/soci-proxy.service")).unwrap());
    let path = folder.path().join("soci-proxy.service");
    fs::write(&path, unit.replace("/usr/local/bin/soci-proxy", BINARY)).unwrap();
    let verified = Daemon::command("systemd-analyze").arg("verify").arg(&path).output().unwrap();
    assert!(
        verified.status.success() && !String::from_utf8_lossy(&verified.stderr).contains("soci-proxy"),
        "{verified:?}"
    );
    output(Daemon::command("systemd-analyze").args(["security", "--offline=true", "--threshold=20"]).arg(&path));
}

/// The compiling stage is replaced by the binary under test, and the base image by Debian.
#[test]
fn the_image_serves_without_root_and_with_a_read_only_root() {
    let (_network, origin, folder) = (Network::enter(), Origin::start(), rig::scratch());
    let script = r#"
        buildah() { command buildah --root "$PWD/store" --runroot "$PWD/run" --storage-driver vfs "$@"; }
        mkdir -p built/out/bin built/out/cache
        strip -o built/out/bin/soci-proxy "$BINARY"
        base=$(buildah from scratch)
        buildah add -q "$base" "$BASE_LAYER" /
        buildah copy -q "$base" /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
        buildah commit -q "$base" base
        buildah build -q --pull-never --isolation chroot --build-arg BASE=localhost/base --build-context build="$PWD/built" \
            --iidfile id --tag proxy "$CHECKOUT"
        buildah inspect --type image proxy >image.json
        mv "$(buildah mount "$(buildah from proxy)")" root"#;
    let mut build = Daemon::command("unshare");
    build
        .args(["--mount", "bash", "-ec", script])
        .current_dir(&folder)
        .env("BINARY", BINARY)
        .env("HOME", folder.path());
    output(build.env("BASE_LAYER", installed("layers/base.tar.gz")).env("CHECKOUT", env!("CARGO_MANIFEST_DIR")));

    let image: Value = serde_json::from_slice(&fs::read(folder.path().join("image.json")).unwrap()).unwrap();
    let config = &image["OCIv1"]["config"];
    let texts = |key: &str| config[key].as_array().unwrap().iter().map(|text| text.as_str().unwrap());
    let (user, volume) =
        (config["User"].as_str().unwrap(), config["Volumes"].as_object().unwrap().keys().next().unwrap());
    // The shell stays, as root: a process that changes its user no longer dies with its parent.
    let enter = r#"mount --bind root root; mount --bind "root$1" "root$1"; mount -o remount,bind,ro root
        mount -t proc proc root/proc; chroot --userspec "$0" root "${@:2}"; exit"#;
    let mut run = Daemon::command("unshare");
    run.args(["--mount", "--pid", "--fork", "--kill-child", "bash", "-ec", enter, user, volume]).current_dir(&folder);
    run.args(texts("Entrypoint").chain(texts("Cmd"))).args(["--upstream", &format!("origin.test={}", origin.url())]);
    let mut container = Daemon::start("the image", run.envs(texts("Env").filter_map(|pair| pair.split_once('='))));
    container.until("it listens", |container| container.log().contains("Admin on [::]:5001").then_some(()));
    let app = Image::new(&[Layer::seeded(1, 11 << 20)]);
    origin.push("app", "v1", &app);
    let indexes =
        ["127.0.0.1:5000", "[::1]:5000"].map(|at| Client::new(at).soci_indexes("app", &app.manifest.digest).len());
    assert_eq!((user, indexes), ("65532:65532", [1, 1]));
}
