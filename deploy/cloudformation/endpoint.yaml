AWSTemplateFormatVersion: "2010-09-09"
Description: An endpoint of soci-proxy in a fleet's VPC, under a private name

Parameters:
  ServiceName:
    Type: String
    Description: The ServiceName output of the service.yaml stack
    AllowedPattern: '.+\.vpce-svc-[0-9a-f]+'
  Vpc:
    Type: AWS::EC2::VPC::Id
  Subnets:
    Type: List<AWS::EC2::Subnet::Id>
    Description: One subnet in each zone that has nodes. The service must also be in those zones.
  RouteTables:
    Type: CommaDelimitedList
    Description: >-
      The route tables of the nodes' subnets, to which the stack adds an S3 gateway endpoint. Leave it empty only if they
      have one already, or every redirected byte is charged as NAT traffic.
    Default: ""
  NodeCidr:
    Type: String
    Description: The address range that may pull
    AllowedPattern: '[0-9.]+/[0-9]+'
  Name:
    Type: String
    Description: The DNS name that nodes use for the proxy. With TLS, it must be the name in the certificate.
    Default: soci-proxy.internal
  Port:
    Type: Number
    Description: Use 443 if the service has a certificate, and 80 if it has none
    Default: 443
    AllowedValues: [80, 443]

Conditions:
  HasRouteTables: !Not [!Equals [!Join ["", !Ref RouteTables], ""]]
  HasTls: !Equals [!Ref Port, "443"]

Resources:
  S3Gateway:
    Type: AWS::EC2::VPCEndpoint
    Condition: HasRouteTables
    Properties:
      VpcEndpointType: Gateway
      ServiceName: !Sub com.amazonaws.${AWS::Region}.s3
      VpcId: !Ref Vpc
      RouteTableIds: !Ref RouteTables
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The soci-proxy endpoint
      VpcId: !Ref Vpc
      SecurityGroupIngress: [{ IpProtocol: tcp, FromPort: !Ref Port, ToPort: !Ref Port, CidrIp: !Ref NodeCidr }]
  Endpoint:
    Type: AWS::EC2::VPCEndpoint
    Properties:
      VpcEndpointType: Interface
      ServiceName: !Ref ServiceName
      VpcId: !Ref Vpc
      SubnetIds: !Ref Subnets
      SecurityGroupIds: [!Ref Group]
  Zone:
    Type: AWS::Route53::HostedZone
    Properties:
      Name: !Ref Name
      VPCs: [{ VPCId: !Ref Vpc, VPCRegion: !Ref AWS::Region }]
  Record:
    Type: AWS::Route53::RecordSet
    Properties:
      HostedZoneId: !Ref Zone
      Name: !Ref Name
      Type: A
      AliasTarget:
        HostedZoneId: !Select [0, !Split [":", !Select [0, !GetAtt Endpoint.DnsEntries]]]
        DNSName: !Select [1, !Split [":", !Select [0, !GetAtt Endpoint.DnsEntries]]]

Outputs:
  Proxy:
    Description: The address to give node-config --proxy, after https:// or http://
    Value: !Sub ${Name}:${Port}
  Url:
    Description: The value for node-config --proxy
    Value: !If [HasTls, !Sub "https://${Name}", !Sub "http://${Name}"]
