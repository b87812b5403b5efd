//! What guarding a private repository costs the proxy, and what pulls cost the origin.

use std::thread;

use rig::{Image, Layer, Origin, Proxy};

use crate::{
    bench::Bench,
    generator::Load,
    report::{Report, Target},
    warm::{BLOB, SIZES, in_turns, on_core, show},
};

const PULLS: usize = 1000;
const NODES: usize = 20;

pub fn measure(bench: &Bench, report: &mut Report) {
    // As long as an ECR password.
    let (origin, login, blob) = (Origin::start(), format!("AWS:{}", "p".repeat(1800)), rig::noise(1, BLOB));
    let (path, upstream) = (origin.push_blob("app", &blob), format!("origin.test={}", origin.url()));
    let proxies = on_core(0, || {
        ["passthrough", "open"].map(|mode| Proxy::start(&bench.binary, &["--upstream", &upstream, "--access", mode]))
    });
    assert!(proxies[1].get(&path).body == blob);
    origin.behave(|origin| origin.logins = Some(vec![login.clone()]));
    assert!(proxies[0].login(&login).get(&path).body == blob && proxies[0].get(&path).status == 401);
    let token = proxies[0].login(&login).get("/v2/token").json();
    let header = format!("Authorization: Bearer {}\r\n", token["token"].as_str().expect("a token"));

    for (name, length) in SIZES {
        let rate = |proxy: &Proxy, headers| {
            on_core(1, || {
                Load { address: &proxy.address, path: &path, headers, blob: &blob, length, discards: true }.rate()
            })
        };
        let [guarded, open] = bench.medians(|| in_turns(|| [rate(&proxies[0], &header), rate(&proxies[1], "")]));
        let peer = format!("`open`: {}", show(open, length));
        report.add(
            &format!("Warm {name} ranges with `passthrough`"),
            show(guarded, length),
            peer,
            guarded / open,
            Target::AtLeast(0.9),
        );
    }
    unchanged_tag(bench, report);
}

fn unchanged_tag(bench: &Bench, report: &mut Report) {
    let (proxy, image, origin) = (bench.proxy(&[]), Image::new(&[Layer::seeded(1, 1000)]), &bench.origin);
    origin.push("small", "v1", &image);
    let pull = || {
        let digest = proxy.head("/v2/small/manifests/v1").expect(200).header("docker-content-digest").to_owned();
        proxy.get(&format!("/v2/small/manifests/{digest}")).expect(200);
        image.blobs().for_each(|(digest, _)| drop(proxy.get(&format!("/v2/small/blobs/{digest}")).expect(200)));
    };
    let counts = || ["GET", "HEAD"].map(|method| origin.count(method, "/small/manifests/"));
    pull();
    let before = counts();
    thread::scope(|scope| (0..NODES).for_each(|_| drop(scope.spawn(|| (0..PULLS / NODES).for_each(|_| pull())))));
    let [gets, heads] = [0, 1].map(|nth| counts()[nth] - before[nth]);
    let measure = format!("Manifest GETs at the origin for 1,000 pulls of an unchanged tag, {NODES} at a time");
    report.add(
        &measure,
        format!("{gets}, and {heads} HEADs"),
        "Direct pulls: 1,000".into(),
        gets as f64 / PULLS as f64,
        Target::AtMost(0.0),
    );
}
