//! Errors, deadlines, health and reflection on the gRPC port.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;
use prost_types::FileDescriptorProto;
use tonic::Code;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use tonic_reflection::pb::v1::{ServerReflectionRequest, ServerReflectionResponse};

use super::{post, service};
use crate::support::{Call, Grpc, RedisServer};

const SERVICE: &str = "envoy.service.ratelimit.v3.RateLimitService";

pub fn health(grpc: &Grpc, service: &str) -> Result<ServingStatus, Code> {
    let request = HealthCheckRequest { service: service.into() }.encode_to_vec();
    let reply = grpc.unary("/grpc.health.v1.Health/Check", &[], &request).map_err(|status| status.code())?;
    Ok(HealthCheckResponse::decode(reply).unwrap().status())
}

#[test]
fn an_invalid_request_gets_a_status_that_names_the_cause() {
    let server = service().start();
    let grpc = server.grpc();
    let mut no_descriptors = Call::new("api", "");
    no_descriptors.request.descriptors.clear();
    let no_unit = Call::new("api", "tenant=a").limit(1, Default::default());
    let cases = [
        (grpc.try_send(&Call::new("", "tenant=a")), "domain must not be empty"),
        (grpc.try_send(&no_descriptors), "descriptor list must not be empty"),
        (grpc.try_send(&no_unit), "needs a unit"),
        (grpc.send_bytes(b"\x0a\x7fshort"), "not a RateLimitRequest"),
    ];
    for (outcome, cause) in cases {
        let status = outcome.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().contains(cause), "{status}");
    }
    let status = grpc.unary("/envoy.service.ratelimit.v2.RateLimitService/ShouldRateLimit", &[], &[]).unwrap_err();
    assert!(status.code() == Code::Unimplemented && status.message().contains(SERVICE), "{status}");
}

#[test]
fn grpc_timeout_shortens_the_wait_for_redis_and_a_store_error_is_unavailable() {
    let mut redis = RedisServer::start();
    let builder = service().env("REDIS_URL", redis.url()).env("ON_FAILURE", "error");
    let server = builder.env("STORE_TIMEOUT", "1h").env("THREADS", "1").start();
    let (grpc, call) = (server.grpc(), Call::new("api", "tenant=a"));
    crate::support::eventually("Redis decides", || grpc.try_send(&call).is_ok());
    redis.freeze();
    let status = grpc.try_send(&call.timeout(Duration::from_millis(20))).unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unavailable, "Redis did not answer in time"));

    redis.kill();
    assert_eq!(post(&server, "/v1/check", r#"{"tenant_id": "a"}"#).status, 503);
    assert_eq!(health(&grpc, "ratelimit"), Ok(ServingStatus::Serving));
}

#[test]
fn health_knows_the_names_that_probes_use() {
    let server = service().start();
    for name in ["", "ratelimit", SERVICE] {
        assert_eq!(health(&server.grpc(), name), Ok(ServingStatus::Serving), "{name}");
    }
    assert_eq!(health(&server.grpc(), "other"), Err(Code::NotFound));
}

#[test]
fn reflection_describes_the_service_and_every_type_that_it_names() {
    let server = service().start();
    let grpc = server.grpc();
    for version in ["v1", "v1alpha"] {
        let ask = |question| {
            let request = ServerReflectionRequest { host: String::new(), message_request: Some(question) };
            let path = format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
            let reply = grpc.unary(&path, &[], &request.encode_to_vec()).unwrap();
            ServerReflectionResponse::decode(reply).unwrap().message_response.unwrap()
        };
        let MessageResponse::ListServicesResponse(list) = ask(MessageRequest::ListServices(String::new())) else {
            panic!("no list of services");
        };
        assert!(list.service.iter().any(|service| service.name == SERVICE), "{list:?}");

        let mut defined_in = BTreeMap::new();
        let mut wanted = vec![(SERVICE.to_owned(), None::<FileDescriptorProto>)];
        while let Some((symbol, user)) = wanted.pop() {
            let MessageResponse::FileDescriptorResponse(found) =
                ask(MessageRequest::FileContainingSymbol(symbol.clone()))
            else {
                panic!("{symbol} is not defined");
            };
            let file = FileDescriptorProto::decode(&*found.file_descriptor_proto[0]).unwrap();
            assert!(user.is_none_or(|user| user == file || user.dependency.iter().any(|name| name == file.name())));
            if defined_in.insert(symbol, file.name.clone()).is_none() {
                let messages = file.message_type.iter().flat_map(|outer| outer.nested_type.iter().chain([outer]));
                let names = messages.flat_map(|message| &message.field).filter_map(|field| field.type_name.as_ref());
                wanted.extend(names.map(|name| (name[1..].to_owned(), Some(file.clone()))));
            }
        }
        assert!(defined_in.contains_key("google.protobuf.UInt64Value"), "{defined_in:?}");
    }
}
