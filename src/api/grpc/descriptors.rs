//! RateLimitService as reflection describes it. envoy-types exports no descriptors, so this declares the fields that
//! tidegate reads or writes, under Envoy's names and numbers.

use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{
    DescriptorProto, EnumDescriptorProto, EnumValueDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
    FileDescriptorSet, MessageOptions, MethodDescriptorProto, OneofDescriptorProto, ServiceDescriptorProto,
};

use Kind::{Enum, List, Message, Scalar};

/// Type names are in full, or else start at the file's package.
#[derive(Clone, Copy)]
enum Kind {
    Scalar(Type),
    Enum(&'static str),
    Message(&'static str),
    List(&'static str),
}

const STRING: Kind = Scalar(Type::String);
const UINT32: Kind = Scalar(Type::Uint32);
const UNITS: [&str; 8] = ["UNKNOWN", "SECOND", "MINUTE", "HOUR", "DAY", "MONTH", "YEAR", "WEEK"];

pub fn rate_limit_service() -> FileDescriptorSet {
    let [duration, wrappers, structure] = well_known();
    let header = message("HeaderValue", &[(1, "key", STRING), (2, "value", STRING)]);
    let base = file("envoy/config/core/v3/base.proto", "envoy.config.core.v3", &[], vec![header]);
    let mut unit = file("envoy/type/v3/ratelimit_unit.proto", "envoy.type.v3", &[], Vec::new());
    unit.enum_type.push(enumeration("RateLimitUnit", &UNITS));
    let common = file(
        "envoy/extensions/common/ratelimit/v3/ratelimit.proto",
        "envoy.extensions.common.ratelimit.v3",
        &[&unit, &wrappers],
        vec![descriptor()],
    );
    let mut rls = file(
        "envoy/service/ratelimit/v3/rls.proto",
        "envoy.service.ratelimit.v3",
        &[&base, &common, &duration, &structure],
        vec![request(), response()],
    );
    let method = MethodDescriptorProto {
        name: Some("ShouldRateLimit".into()),
        input_type: Some(format!(".{}.RateLimitRequest", rls.package())),
        output_type: Some(format!(".{}.RateLimitResponse", rls.package())),
        ..Default::default()
    };
    rls.service.push(ServiceDescriptorProto {
        name: Some("RateLimitService".into()),
        method: vec![method],
        options: None,
    });
    FileDescriptorSet { file: vec![duration, wrappers, structure, base, unit, common, rls] }
}

fn request() -> DescriptorProto {
    let descriptors = List(".envoy.extensions.common.ratelimit.v3.RateLimitDescriptor");
    message("RateLimitRequest", &[(1, "domain", STRING), (2, "descriptors", descriptors), (3, "hits_addend", UINT32)])
}

fn descriptor() -> DescriptorProto {
    let fields = [
        (1, "entries", List("RateLimitDescriptor.Entry")),
        (2, "limit", Message("RateLimitDescriptor.RateLimitOverride")),
        (3, "hits_addend", Message(".google.protobuf.UInt64Value")),
        (4, "is_negative_hits", Scalar(Type::Bool)),
    ];
    let limit = [(1, "requests_per_unit", UINT32), (2, "unit", Enum(".envoy.type.v3.RateLimitUnit"))];
    let entry = message("Entry", &[(1, "key", STRING), (2, "value", STRING)]);
    let nested_type = vec![entry, message("RateLimitOverride", &limit)];
    DescriptorProto { nested_type, ..message("RateLimitDescriptor", &fields) }
}

fn response() -> DescriptorProto {
    let fields = [
        (1, "overall_code", Enum("RateLimitResponse.Code")),
        (2, "statuses", List("RateLimitResponse.DescriptorStatus")),
        (3, "response_headers_to_add", List(".envoy.config.core.v3.HeaderValue")),
        (5, "raw_body", Scalar(Type::Bytes)),
        (6, "dynamic_metadata", Message(".google.protobuf.Struct")),
    ];
    let status = [
        (1, "code", Enum("RateLimitResponse.Code")),
        (2, "current_limit", Message("RateLimitResponse.RateLimit")),
        (3, "limit_remaining", UINT32),
        (4, "duration_until_reset", Message(".google.protobuf.Duration")),
    ];
    let limit =
        [(3, "name", STRING), (1, "requests_per_unit", UINT32), (2, "unit", Enum("RateLimitResponse.RateLimit.Unit"))];
    let limit = DescriptorProto { enum_type: vec![enumeration("Unit", &UNITS)], ..message("RateLimit", &limit) };
    DescriptorProto {
        nested_type: vec![limit, message("DescriptorStatus", &status)],
        enum_type: vec![enumeration("Code", &["UNKNOWN", "OK", "OVER_LIMIT"])],
        ..message("RateLimitResponse", &fields)
    }
}

fn well_known() -> [FileDescriptorProto; 3] {
    let google = |name, messages| file(&format!("google/protobuf/{name}.proto"), "google.protobuf", &[], messages);
    let duration = message("Duration", &[(1, "seconds", Scalar(Type::Int64)), (2, "nanos", Scalar(Type::Int32))]);
    let wrapper = message("UInt64Value", &[(1, "value", Scalar(Type::Uint64))]);

    let mut entry = message("FieldsEntry", &[(1, "key", STRING), (2, "value", Message("Value"))]);
    entry.options = Some(MessageOptions { map_entry: Some(true), ..Default::default() });
    let mut map = message("Struct", &[(1, "fields", List("Struct.FieldsEntry"))]);
    map.nested_type.push(entry);
    let kinds = [
        (1, "null_value", Enum("NullValue")),
        (2, "number_value", Scalar(Type::Double)),
        (3, "string_value", STRING),
        (4, "bool_value", Scalar(Type::Bool)),
        (5, "struct_value", Message("Struct")),
        (6, "list_value", Message("ListValue")),
    ];
    let mut value = message("Value", &kinds);
    value.oneof_decl.push(OneofDescriptorProto { name: Some("kind".into()), options: None });
    value.field.iter_mut().for_each(|field| field.oneof_index = Some(0));
    let mut structure = google("struct", vec![map, value, message("ListValue", &[(1, "values", List("Value"))])]);
    structure.enum_type.push(enumeration("NullValue", &["NULL_VALUE"]));

    [google("duration", vec![duration]), google("wrappers", vec![wrapper]), structure]
}

fn file(
    name: &str,
    package: &str,
    imports: &[&FileDescriptorProto],
    mut messages: Vec<DescriptorProto>,
) -> FileDescriptorProto {
    qualify(&mut messages, package);
    FileDescriptorProto {
        name: Some(name.into()),
        package: Some(package.into()),
        dependency: imports.iter().map(|import| import.name().into()).collect(),
        message_type: messages,
        syntax: Some("proto3".into()),
        ..Default::default()
    }
}

fn qualify(messages: &mut [DescriptorProto], package: &str) {
    for message in messages {
        let names = message.field.iter_mut().filter_map(|field| field.type_name.as_mut());
        names.filter(|name| !name.starts_with('.')).for_each(|name| *name = format!(".{package}.{name}"));
        qualify(&mut message.nested_type, package);
    }
}

fn message(name: &str, fields: &[(i32, &str, Kind)]) -> DescriptorProto {
    let field = fields.iter().map(|&(number, name, kind)| field(number, name, kind)).collect();
    DescriptorProto { name: Some(name.into()), field, ..Default::default() }
}

fn field(number: i32, name: &str, kind: Kind) -> FieldDescriptorProto {
    let (label, of_type, type_name) = match kind {
        Scalar(scalar) => (Label::Optional, scalar, None),
        Enum(name) => (Label::Optional, Type::Enum, Some(name)),
        Message(name) => (Label::Optional, Type::Message, Some(name)),
        List(name) => (Label::Repeated, Type::Message, Some(name)),
    };
    let camel_case = |joined: String, word: String| joined + &word[..1].to_uppercase() + &word[1..];
    FieldDescriptorProto {
        name: Some(name.into()),
        json_name: name.split('_').map(String::from).reduce(camel_case),
        number: Some(number),
        label: Some(label.into()),
        r#type: Some(of_type.into()),
        type_name: type_name.map(String::from),
        ..Default::default()
    }
}

/// Values are numbered from 0.
fn enumeration(name: &str, values: &[&str]) -> EnumDescriptorProto {
    let value = |(&name, number): (&&str, i32)| EnumValueDescriptorProto {
        name: Some(name.into()),
        number: Some(number),
        options: None,
    };
    EnumDescriptorProto {
        name: Some(name.into()),
        value: values.iter().zip(0..).map(value).collect(),
        ..Default::default()
    }
}
