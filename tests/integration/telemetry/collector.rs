//! An OTLP receiver, for HTTP and gRPC on one port.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

const GRPC_FRAME_HEADER: [u8; 5] = [0; 5];

pub struct Collector {
    pub address: std::net::SocketAddr,
    pub received: Arc<Mutex<Received>>,
    _runtime: Runtime,
}

/// Each item comes with the attributes of its resource.
#[derive(Default)]
pub struct Received {
    pub metrics: Vec<(Vec<KeyValue>, Metric)>,
    pub spans: Vec<(Vec<KeyValue>, Span)>,
    pub headers: Vec<HeaderMap>,
}

impl Collector {
    pub fn start() -> Collector {
        Collector::serve(None)
    }

    /// Also returns its certificate, in PEM.
    pub fn start_with_tls() -> (Collector, String) {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let (chain, key) =
            (vec![identity.cert.der().clone()], identity.signing_key.serialize_der().try_into().unwrap());
        let mut config = config.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        (Collector::serve(Some(Arc::new(config).into())), identity.cert.pem())
    }

    fn serve(tls: Option<TlsAcceptor>) -> Collector {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, received) = (listener.local_addr().unwrap(), Arc::<Mutex<Received>>::default());
        let shared = received.clone();
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (shared, tls) = (shared.clone(), tls.clone());
                let service = service_fn(move |request| receive(request, shared.clone()));
                let server = auto::Builder::new(TokioExecutor::new());
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => server.serve_connection(TokioIo::new(tls.accept(stream).await?), service).await,
                        None => server.serve_connection(TokioIo::new(stream), service).await,
                    }
                });
            }
        });
        Collector { address, received, _runtime: runtime }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

async fn receive(
    request: Request<Incoming>,
    received: Arc<Mutex<Received>>,
) -> Result<Response<impl Body<Data = Bytes, Error = Infallible>>, hyper::Error> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let grpc = head.headers["content-type"] == "application/grpc";
    let message = body.slice(if grpc { GRPC_FRAME_HEADER.len() } else { 0 }..);

    let mut received = received.lock();
    match head.uri.path() {
        "/v1/metrics" | "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export" => {
            for batch in ExportMetricsServiceRequest::decode(message).unwrap().resource_metrics {
                let resource = batch.resource.unwrap().attributes;
                let metrics = batch.scope_metrics.into_iter().flat_map(|scope| scope.metrics);
                received.metrics.extend(metrics.map(|metric| (resource.clone(), metric)));
            }
        }
        "/v1/traces" | "/opentelemetry.proto.collector.trace.v1.TraceService/Export" => {
            for batch in ExportTraceServiceRequest::decode(message).unwrap().resource_spans {
                let resource = batch.resource.unwrap().attributes;
                let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
                received.spans.extend(spans.map(|span| (resource.clone(), span)));
            }
        }
        other => panic!("nothing is served at {other}"),
    }
    let response = Response::builder().header("content-type", &head.headers["content-type"]);
    received.headers.push(head.headers);

    let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    let body = Full::from(if grpc { &GRPC_FRAME_HEADER[..] } else { &[] });
    Ok(response.body(body.with_trailers(std::future::ready(grpc.then_some(Ok(ok))))).unwrap())
}

/// A text attribute; empty if there is none.
pub fn attribute<'a>(attributes: &'a [KeyValue], key: &str) -> &'a str {
    let value =
        attributes.iter().find(|attribute| attribute.key == key).and_then(|it| it.value.as_ref()?.value.as_ref());
    if let Some(any_value::Value::StringValue(text)) = value { text } else { "" }
}
