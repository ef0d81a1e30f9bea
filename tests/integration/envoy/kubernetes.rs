//! The tidegate containers in `examples/kubernetes/` start with their own settings and rules.

use super::*;
use crate::support::{Call, http};

fn exercise(path: &str, containers: &str) {
    let pod = &resource(path, "Deployment")["spec"]["template"]["spec"];
    let container =
        pod[containers].as_array().unwrap().iter().find(|container| container["name"] == "tidegate").unwrap();
    let settings = container["env"].as_array().unwrap().iter();
    let settings: Vec<_> =
        settings.filter_map(|entry| Some((entry["name"].as_str()?, entry["value"].as_str()?))).collect();
    assert!(settings.contains(&("RULES", container["volumeMounts"][0]["mountPath"].as_str().unwrap())));

    let redis = RedisServer::start();
    let rules = Tidegate::with_rules(resource(path, "ConfigMap")["data"]["api.yaml"].as_str().unwrap());
    let portable = settings.iter().filter(|(name, _)| !["RULES", "REDIS_URL", "HOST", "PORT"].contains(name));
    let tidegate = on_redis(portable.fold(rules, |builder, (name, value)| builder.env(name, value)), &redis).start();

    assert_eq!(tidegate.grpc().admitted(&Call::new("api", "tenant=acme, route=/login"), 7), 5);
    let probe = container["livenessProbe"]["httpGet"]["path"].as_str().unwrap();
    assert_eq!(http::get(&tidegate.http_url(probe)).status, 200);
}

#[test]
fn the_deployment_serves_its_config_map() {
    exercise("kubernetes/deployment.yaml", "containers");
}

#[test]
fn the_sidecar_serves_its_config_map() {
    exercise("kubernetes/sidecar.yaml", "initContainers");
}
