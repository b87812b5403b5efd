//! What metrics and traces cost the serving path.

use rig::Collector;

use crate::{
    bench::{Bench, REPOSITORY},
    generator::Load,
    report::{Report, Target},
    warm::{BLOB, SIZES, in_turns, on_core, show},
};

pub fn measure(bench: &Bench, report: &mut Report) {
    let (blob, collector, (name, length)) = (rig::noise(1, BLOB), Collector::start(), SIZES[0]);
    let path = bench.origin.push_blob(REPOSITORY, &blob);
    let sampled = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url),
        ("OTEL_TRACES_SAMPLER", "parentbased_traceidratio"),
        ("OTEL_TRACES_SAMPLER_ARG", "0.01"),
    ];
    let start =
        |variables: &[(&str, &str)]| on_core(0, || bench.launch(&[]).variables(variables.iter().copied()).start());
    let proxies = [start(&sampled), start(&[("OTEL_SDK_DISABLED", "true")])];
    proxies.iter().for_each(|proxy| assert!(proxy.get(&path).body == blob));
    let rate = |proxy: &rig::Proxy| {
        on_core(1, || {
            Load { address: &proxy.address, path: &path, headers: "", blob: &blob, length, discards: false }.rate()
        })
    };
    let [on, off] = bench.medians(|| in_turns(|| proxies.each_ref().map(rate)));
    assert!(!collector.received("traces").is_empty() && proxies[1].metric("soci_proxy") == 0.0);
    let measure = format!("Warm {name} ranges with metrics on and 1% of traces sampled");
    report.add(
        &measure,
        show(on, length),
        format!("With both off: {}", show(off, length)),
        on / off,
        Target::AtLeast(0.95),
    );
}
