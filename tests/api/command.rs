//! The command line, and the life of the process.

use std::{fs, io::Read, net::TcpStream, process::Command};

use rig::{Daemon, eventually, noise};

use crate::{BINARY, MIB, start};

fn failure(command: &mut Command) -> String {
    let ran = command.output().unwrap();
    assert!(!ran.status.success());
    String::from_utf8(ran.stderr).unwrap()
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let folder = rig::scratch();
    let file = "listen = '127.0.0.1:0'\nadmin_listen = 'localhost:0'\ncache_dir = 'beside'\ncache_size = '1GiB'\n\
                memory_size = '1MiB'\n[[upstream]]\nname = 'from-file'\nurl = 'http://127.0.0.1:9'";
    fs::write(folder.path().join("proxy.toml"), file).unwrap();
    let mut command = Daemon::command(BINARY);
    command.args(["serve", "--memory-size", "3MiB", "--config"]).arg(folder.path().join("proxy.toml"));
    command.env("SOCI_PROXY_CACHE_SIZE", "2GiB").env("SOCI_PROXY_MEMORY_SIZE", "2MiB");
    // Kubernetes sets this in every pod beside a service named soci-proxy.
    command.env("SOCI_PROXY_PORT", "tcp://10.0.0.1:5000");
    let greeting = Daemon::start("the proxy", &mut command)
        .until("it greets", |proxy| Some(proxy.log()).filter(|log| log.contains("soci-proxy run")));
    let cache = format!(
        "{}/beside, up to 2.0 GiB on disk and 3.0 MiB in memory\nUpstreams: from-file\n",
        folder.path().display()
    );
    assert!(greeting.contains(&cache) && greeting.contains(" from-file/<repository>:<tag>"), "{greeting}");
}

#[test]
fn a_start_that_cannot_work_names_the_cause() {
    let (origin, running) = start(&[]);
    let upstream = format!("a={}", origin.url());
    for (arguments, cause) in [
        (["--config", "/no/such.toml"], "cannot read /no/such.toml"),
        (["--cache-size", "much"], "--cache-size"),
        (["--upstream", "b=registry:5000"], "starts with https://"),
        (["--upstream", &upstream], "a is named twice"),
        (["--listen", &running.address], "(--listen)"),
        (["--cache-size", "1GiB"], "another soci-proxy is using it"),
    ] {
        let mut command = Daemon::command(BINARY);
        command
            .args(["serve", "--upstream", &upstream])
            .args(arguments)
            .env("SOCI_PROXY_CACHE_DIR", running.cache_dir());
        let message =
            failure(command.env("SOCI_PROXY_LISTEN", "127.0.0.1:0").env("SOCI_PROXY_ADMIN_LISTEN", "127.0.0.1:0"));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn sigterm_lets_answers_under_way_finish() {
    let (origin, mut proxy) = start(&[]);
    let blob = noise(1, 3 * MIB);
    origin.hold_from(MIB);
    let mut answer = proxy.open(&origin.push_blob("app", &blob));
    let _idle = TcpStream::connect(&proxy.address).unwrap();
    proxy.admin.get("/readyz").expect(200);
    proxy.daemon.terminate();
    eventually("it takes no new connection", || TcpStream::connect(&proxy.address).err());
    assert_eq!(["/readyz", "/healthz"].map(|path| proxy.admin.get(path).status), [503, 200]);

    origin.release();
    let mut received = Vec::new();
    answer.read_to_end(&mut received).unwrap();
    assert!(received == blob && proxy.daemon.exit_status().success());
    assert_eq!(proxy.logged("still busy"), 0);
}

#[test]
fn the_ztoc_command_writes_what_the_proxy_serves_and_harms_no_file() {
    let (origin, proxy) = start(&[]);
    let (image, folder) = (rig::Image::new(&[rig::Layer::seeded(1, 5 * MIB)]), rig::scratch());
    origin.push("app", "v1", &image);
    proxy.soci_indexes("app", &image.manifest.digest);
    let ztoc = |layer: &str, output: &str| {
        let mut command = Daemon::command(BINARY);
        command.current_dir(&folder).args(["ztoc", layer, "--output", output]);
        command
    };
    fs::write(folder.path().join("layer"), &image.layers[0].bytes).unwrap();
    assert!(failure(&mut ztoc("layer", "./layer")).contains("the layer itself"));
    assert!(failure(&mut ztoc("layer", "absent/ztoc")).contains("does not exist"));
    let digest = rig::output(&mut ztoc("layer", "ztoc"));
    assert!(failure(&mut ztoc("absent", "ztoc")).contains("cannot index absent"));
    let served = proxy.get(&format!("/v2/app/blobs/{}", digest.trim())).expect(200);
    assert!(served.body == fs::read(folder.path().join("ztoc")).unwrap());
}
