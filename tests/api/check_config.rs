//! `check-config`, and the other commands that only print.

use std::fs;

use rig::{Daemon, output};

use crate::BINARY;

const CONFIG: &str = r#"
admin_token = "secret-1"
access = "clients"
cache_size = "1.5 GiB"
queue = "http://127.0.0.1:9/queue"
upstream = [{ name = "Origin.Test", username = "me", password = "secret-2", proxy = "http://me:secret-3@127.0.0.1:9" }]
client = [{ name = "fleet", token = { env = "TOKEN" }, repositories = ["**"] }]
rule = [{ repositories = ["docker.io/python"], platforms = ["linux/arm64"], span_size = "2MiB" }]
on_push = [{ repositories = ["origin.test/a/*"], tags = ["v*"], publish = 2 }]
"#;

#[test]
fn the_effective_config_hides_secrets_and_loads_again_as_itself() {
    let folder = rig::scratch();
    let check = |text: &str, more: &[&str]| {
        fs::write(folder.path().join("config"), text).unwrap();
        let mut command = Daemon::command(BINARY);
        command.env("TOKEN", "secret-4").env("SOCI_PROXY_CACHE_DIR", folder.path().join("cache"));
        output(command.args(["check-config", "--config"]).arg(folder.path().join("config")).args(more))
    };
    let shown = check(CONFIG, &["--tag-ttl", "90s"]);
    assert!(!shown.contains("secret-") && !folder.path().join("cache").exists(), "{shown}");
    for line in
        [r#"tag_ttl = "1m 30s""#, r#"cache_size = "1536MiB""#, r#"password = "<hidden>""#, "docker.io/library/python"]
    {
        assert!(shown.contains(line), "{shown}");
    }
    let loadable = shown.replace(r#"proxy = "<hidden>""#, r#"proxy = "http://127.0.0.1:9""#);
    assert_eq!(check(&loadable, &[]), shown);
}

#[test]
fn the_version_and_completions_are_printed() {
    assert_eq!(output(Daemon::command(BINARY).arg("--version")), format!("soci-proxy {}\n", env!("CARGO_PKG_VERSION")));
    for shell in ["bash", "zsh", "fish"] {
        assert!(output(Daemon::command(BINARY).args(["completions", shell])).contains("prefetch-size"));
    }
}
