//! The AWS SDK against moto, in front of a fake registry with ECR's manners.

use rig::{Behaviour, Image, Launch, Layer, Moto, Origin, aws_variables};

use crate::BINARY;

fn tag_in(account: &str) -> String {
    format!("/v2/{account}.dkr.ecr.eu-west-1.amazonaws.com/app/manifests/v1")
}

#[test]
fn one_password_serves_a_region_and_neither_its_past_expiry_nor_refusals_cause_a_loop() {
    let (moto, origin) = (Moto::start(), Origin::start());
    origin.push("app", "v1", &Image::new(&[Layer::seeded(1, 100)]));
    // moto's password names the account that asked for it, which shows that the role was assumed.
    for (role, account, calls) in
        [("", "123456789012", 1), ("role_arn = 'arn:aws:iam::210987654321:role/pull'", "210987654321", 2)]
    {
        origin.behave(|origin| *origin = Behaviour::dialects(&format!("AWS:{account}-auth-token")).remove(0).1);
        let config = format!("[[upstream]]\nname = '*.dkr.ecr.*.amazonaws.com'\nurl = '{}'\n{role}", origin.url());
        let proxy =
            Launch::new(BINARY, &["--log-level", "debug"]).config(&config).variables(aws_variables(&moto.url)).start();
        let before = moto.calls();
        for account in ["111111111111", "222222222222"].repeat(10) {
            proxy.get(&tag_in(account)).expect(200);
        }
        assert_eq!(moto.calls() - before, calls);

        origin.behave(|origin| origin.logins = Some(Vec::new()));
        (0..10).for_each(|_| assert_eq!(proxy.get(&tag_in("111111111111")).refusal(), (403, "DENIED".into())));
        assert_eq!(moto.calls() - before, calls + 1, "one renewal for the 403");
        assert_eq!(proxy.logged("auth-token") + proxy.logged("rig-secret"), 0);
    }
}

#[test]
fn an_ecr_api_that_is_down_is_an_outage_and_is_named() {
    let (mut api, origin) = (Origin::start(), Origin::start());
    api.stop();
    let upstream = format!("111111111111.dkr.ecr.eu-west-1.amazonaws.com={}", origin.url());
    let proxy = Launch::new(BINARY, &["--upstream", &upstream]).variables(aws_variables(&api.url())).start();
    proxy.get(&tag_in("111111111111")).expect(503);
    assert_eq!(proxy.logged("cannot get an ECR password upstream=111111111111.dkr.ecr"), 1);
}
