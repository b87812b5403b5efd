//! Whatever containerd or skopeo can pull from a registry directly, both can pull through the proxy.

use rig::{Behaviour, Daemon, Image, Launch, Layer, Manifest, Network, Node, Origin, Snapshotter, media_type};

use crate::BINARY;

const LOGIN: &str = "user:password";

/// Pulls with each client, and returns what the failures printed.
fn failures(node: &Node, registry: &str, image: &str, login: Option<&str>) -> Vec<String> {
    let (folder, mut ctr, mut skopeo) =
        (rig::scratch(), node.ctr("content fetch --plain-http"), Daemon::command("skopeo"));
    ctr.args(login.map(|login| format!("--user={login}"))).arg(format!("{registry}/{image}"));
    let address = registry.replace("origin.test:", &format!("{}:", Network::HOST)).replace("proxy.test", Network::HOST);
    skopeo.env("HOME", folder.path()).args(["copy", "--insecure-policy", "--src-tls-verify=false"]);
    skopeo.args(login.map(|login| format!("--src-creds={login}"))).arg(format!("docker://{address}/{image}"));
    skopeo.arg(format!("dir:{}/copy", folder.path().display()));
    let failed =
        [ctr, skopeo].map(|mut client| client.output().unwrap()).into_iter().filter(|ran| !ran.status.success());
    failed.map(|ran| String::from_utf8_lossy(&ran.stderr).into()).collect()
}

#[test]
fn every_registry_that_a_client_can_pull_from_works_through_the_proxy() {
    let (network, origin) = (Network::enter(), Origin::at(&format!("{}:5002", Network::HOST)));
    let (node, mut wrong) = (Node::start(&network, Snapshotter::Overlay), Vec::new());
    for (nth, (name, behaviour)) in (0..).zip(Behaviour::dialects(LOGIN).into_iter().chain(Behaviour::oddities(LOGIN)))
    {
        origin.behave(|own| *own = behaviour);
        // The two ways pull different images, so that containerd holds nothing of the second.
        let [_, (image, list)] = [("direct", 2 * nth), ("proxied", 2 * nth + 1)].map(|(tag, seed)| {
            let image = Image::new(&[Layer::seeded(seed, 1_500_000)]);
            let list = Manifest::list(media_type::INDEX, &[("amd64", &image)]);
            origin.push("hub/app", &image.manifest.digest, &image);
            origin.push_manifest("hub/app", tag, &list);
            (image, list)
        });
        let direct = failures(&node, "origin.test:5002", "hub/app:direct", Some(LOGIN));
        // A common registry's fake adds faults that have been reported of it, some of which stop both clients.
        if direct.len() == 2 && Behaviour::oddities(LOGIN).iter().any(|(odd, _)| *odd == name) {
            wrong.push(format!("{name}: neither client can pull from this fake: {direct:?}"));
        }

        // Every other upstream has `hub` in its URL, as a Harbor project or an ECR pull-through prefix does.
        let (prefix, repository) = if nth % 2 == 0 { ("/v2/hub", "app") } else { ("", "hub/app") };
        let url = origin.url() + prefix;
        let config = format!(
            "access = 'open'\nmin_layer_size = 0\n[[upstream]]\nname = 'origin.test'\nurl = '{url}'\n\
             username = 'user'\npassword = 'password'"
        );
        let proxy = Launch::new(BINARY, &["--listen", &format!("{}:5000", Network::HOST)]).config(&config).start();
        let proxied = failures(&node, "proxy.test:5000", &format!("origin.test/{repository}:proxied"), None);
        wrong.extend(proxied.iter().map(|failure| format!("{name}: {failure}")));
        let get = |path: String| proxy.get(&format!("/v2/{repository}/{path}"));
        let (variant, referrers) = (get("manifests/proxied-soci".into()), get(format!("referrers/{}", list.digest)));
        let found = (
            variant.status == 200 && variant.body != list.bytes,
            referrers.status == 200 && referrers.json()["manifests"] == serde_json::json!([]),
            proxied.is_empty() && proxy.soci_indexes(repository, &image.manifest.digest).len() == 1,
        );
        if found != (true, true, true) {
            wrong.push(format!("{name}: the variant, the referrers and the index are right: {found:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
