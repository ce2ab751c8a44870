{{- $port := empty .Values.gate.tlsSecret | ternary "http" "https" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rescind.metadata" (list . "") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rescind.metadata" (list . "gate") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "rescind.selector" (list . "gate") | nindent 4 }}
  ports:
    - {name: {{ $port }}, port: {{ int .Values.service.port }}, targetPort: {{ $port }}, appProtocol: {{ $port }}}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "rescind.metadata" (list $ "gate") | nindent 2 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        # Not /metrics, which asks for no token.
        paths:
          {{- range $path, $type := dict "/" "Exact" "/openapi.json" "ImplementationSpecific" "/console" "Prefix" "/v1" "Prefix" }}
          - path: {{ $path }}
            pathType: {{ $type }}
            backend:
              service:
                name: {{ include "rescind.name" $ }}-gate
                port: {name: {{ $port }}}
          {{- end }}
{{- end }}
{{- end }}
