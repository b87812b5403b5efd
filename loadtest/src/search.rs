//! Listing and searching a catalog of 100,000 images, against one of a tenth that size.

use std::fs;

use serde_json::json;
use soci_proxy_formats::record::envelope;

use crate::{
    bench::{Bench, peak_mib, seconds},
    report::{Report, Target},
};

pub fn measure(bench: &Bench, report: &mut Report) {
    let [tenth, whole] = [10_000, 100_000].map(|count| times(bench, count));
    for (nth, name) in ["The status page", "The first search by tag", "A later search"].iter().enumerate() {
        let (ours, peer) = (format!("{:.2} s", whole[nth]), format!("With 10,000: {:.2} s", tenth[nth]));
        report.add(&format!("{name}, with 100,000 images"), ours, peer, whole[nth] / tenth[nth], Target::AtMost(12.0));
    }
}

fn times(bench: &Bench, count: usize) -> [f64; 3] {
    let proxy = bench.proxy(&[]);
    for nth in 0..count {
        let (name, digest) = (format!("team/service-{}", nth % 1000), |own: usize| rig::digest(&own.to_le_bytes()));
        let entry = json!({
            "upstream": "origin.test", "repository": name, "digest": digest(nth), "tags": [format!("build-{nth}.")],
            "layers": Vec::from_iter((1..20).map(|layer| digest(layer * count + nth))), "size": 1, "variants": [], "asked_at": 0,
        });
        let folder = proxy.cache_dir().join(format!("records/_images/origin.test/{name}/_"));
        let record = envelope::wrap(entry.to_string().into()).concat();
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(digest(nth).replace(':', "-")), record))
            .expect("room");
    }
    let search = || {
        let find = || proxy.admin.get("/api/v1/images?search=build-7.").expect(200).json();
        let found = rig::within(5, "every entry is read", || Some(find()).filter(|found| found["unsearched"] == 0));
        assert_eq!(found["total"], 1);
    };
    let page = || assert!(proxy.admin.get("/").expect(200).text().contains(&format!("1 to 50 of {count}")));
    // The newest entries are read again by every search, for a moment.
    std::thread::sleep(std::time::Duration::from_secs(3));
    let times = [seconds(page), seconds(search), seconds(search)];
    eprintln!("  {count} images: {:.0} MiB", peak_mib(&proxy));
    times
}
