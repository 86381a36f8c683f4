#nullable enable
using System;
using System.Collections.Generic;
using System.Linq;
using System.Reflection;
using System.Runtime.ExceptionServices;
using System.Runtime.Serialization;

namespace LibEngine
{
    /// <summary>A parameter, property or field that stands for one key of a JSON object.</summary>
    internal sealed class Member
    {
        const BindingFlags Public = BindingFlags.Public | BindingFlags.Instance;
        // What the compiler's attributes hold for `string?`.
        const byte AnnotatedAsNullable = 2;

        readonly ParameterInfo? parameter;
        // A constructor's parameter has one too, if the type has a property or field of its name.
        readonly MemberInfo? storage;

        Member(ParameterInfo? parameter, MemberInfo? storage, Type type) =>
            (this.parameter, this.storage, Type) = (parameter, storage, type);

        public Type Type { get; }

        public string Key => Attribute<DataMemberAttribute>()?.Name ?? storage?.Name ?? parameter!.Name;

        public bool IsOptional => parameter?.HasDefaultValue ?? false;

        public object? Default
        {
            get
            {
                // Reflection gives the default of a nullable enum as a number.
                var (value, type) = (parameter!.DefaultValue, Nullable.GetUnderlyingType(Type) ?? Type);
                return value != null && type.IsEnum ? Enum.ToObject(type, value) : value;
            }
        }

        /// <summary>Whether it is a reference with a question mark. .NET Standard has no call that tells.</summary>
        public bool IsNullableReference
        {
            get
            {
                var own = parameter?.CustomAttributes ?? storage!.CustomAttributes;
                byte? flag = NullableFlag(own, "NullableAttribute");
                for (var scope = parameter?.Member ?? storage; scope != null; scope = scope.DeclaringType)
                    flag ??= NullableFlag(scope.CustomAttributes, "NullableContextAttribute");
                return flag == AnnotatedAsNullable && !Type.IsValueType;
            }
        }

        public static Member Of(ParameterInfo parameter) => new Member(parameter, null, parameter.ParameterType);

        /// <summary>What a type's constructor takes, and what can be set after it.</summary>
        public static (Member[] Arguments, Member[] Settable) Of(Type type, ConstructorInfo? constructor)
        {
            var stored = Stored(type).ToList();
            var arguments = new List<Member>();
            foreach (var parameter in constructor?.GetParameters() ?? Array.Empty<ParameterInfo>())
            {
                var same = stored.Find(each =>
                    each.storage!.Name.Equals(parameter.Name, StringComparison.OrdinalIgnoreCase));
                if (same != null) stored.Remove(same);
                arguments.Add(new Member(parameter, same?.storage, parameter.ParameterType));
            }
            var settable = stored.Where(each =>
                each.storage is FieldInfo { IsInitOnly: false } or PropertyInfo { SetMethod: { IsPublic: true } });
            return (arguments.ToArray(), settable.ToArray());
        }

        /// <summary>A struct's properties of its own type, such as a vector's `normalized`, would never end.</summary>
        public static IEnumerable<(string Key, object? Value)> ValuesOf(object owner) =>
            Stored(owner.GetType())
                .Where(each => !(each.Type.IsValueType && each.Type == owner.GetType()))
                .Select(each => (each.Key, each.Get(owner)));

        /// <summary>Runs the host's code through reflection, and throws what that throws without a wrapper.</summary>
        public static object? Unwrapped(Func<object?> call)
        {
            try { return call(); }
            catch (TargetInvocationException wrapper) when (wrapper.InnerException != null)
            {
                ExceptionDispatchInfo.Throw(wrapper.InnerException);
                throw;
            }
        }

        public T? Attribute<T>() where T : Attribute =>
            parameter?.GetCustomAttribute<T>() ?? storage?.GetCustomAttribute<T>();

        public void Set(object owner, object? value)
        {
            if (storage is FieldInfo field) field.SetValue(owner, value);
            else ((PropertyInfo)storage!).SetValue(owner, value);
        }

        object? Get(object owner) => storage is FieldInfo field
            ? field.GetValue(owner)
            : Unwrapped(() => ((PropertyInfo)storage!).GetValue(owner));

        static IEnumerable<Member> Stored(Type type)
        {
            var fields = type.GetFields(Public).Select(field => new Member(null, field, field.FieldType));
            var properties = type.GetProperties(Public)
                .Where(property => property.GetMethod is { IsPublic: true })
                .Where(property => property.GetIndexParameters().Length == 0)
                .Select(property => new Member(null, property, property.PropertyType));
            return fields.Concat(properties).Where(each => each.Attribute<IgnoreDataMemberAttribute>() == null);
        }

        static byte? NullableFlag(IEnumerable<CustomAttributeData> attributes, string name)
        {
            var attribute = attributes.FirstOrDefault(each => each.AttributeType.Name == name);
            object? flags = attribute?.ConstructorArguments.FirstOrDefault().Value;
            // A generic type has a flag for itself, and then those of its arguments.
            return (flags is IList<CustomAttributeTypedArgument> list ? list[0].Value : flags) as byte?;
        }
    }
}
